"""The two suites of Wang et al. (2022), and the sets that each holds."""

_ANLI = ("anli_r1", "anli_r2", "anli_r3")
_SUPER_GLUE = ("super_glue_cb", "super_glue_copa", "super_glue_rte", "super_glue_wic", "super_glue_wsc.fixed")

SUITES: dict[str, tuple[str, ...]] = {
    # Every promptsource template of the original task.
    "t0": (*_ANLI, *_SUPER_GLUE, "hellaswag", "story_cloze", "winogrande_xl"),
    # One prompt each, lm-evaluation-harness's.
    "eai": (
        *_ANLI,
        *_SUPER_GLUE,
        *("super_glue_boolq", "super_glue_multirc", "glue_mrpc", "glue_qnli", "glue_qqp", "glue_sst2", "glue_wnli"),
        *("arc_challenge", "arc_easy", "headqa_en", "hellaswag", "lambada_openai", "logiqa", "mathqa", "openbookqa"),
        *("piqa", "prost", "pubmedqa", "race", "sciq", "trivia_qa", "web_questions", "winogrande_xl"),
    ),
}
