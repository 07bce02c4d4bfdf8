"""A made-up row in the fields of each set, and ways to save rows."""

import json

_PAIR = {"premise": "Ann owns a boat.", "hypothesis": "Ann can sail", "label": 1}
_LETTERED = {"choices": {"text": ["ice", "steam", "fog", "sand"], "label": list("ABCD")}, "answerKey": "B"}
_RACE = [
    {"question": "Ann went to  _  .", "options": ["sea", "bed", "town", "work"], "answer": "A"},
    {"question": "Who sailed?", "options": ["Bo", "Ann", "Cy", "Di"], "answer": "B"},
    {"question": "How was it?", "options": ["Hot", "Dry", "Wet", "Dull"], "answer": "C"},
]
ROWS = {
    **dict.fromkeys(("anli_r1", "anli_r2", "anli_r3", "super_glue_cb", "super_glue_rte"), _PAIR),
    **{key: {"question": "What does boiling make?", **_LETTERED} for key in ("arc_challenge", "arc_easy")},
    **{key: {"sentence1": "It rained.", "sentence2": "Rain fell.", "label": 1} for key in ("glue_mrpc", "glue_wnli")},
    "glue_qnli": {"question": "Who sailed?", "sentence": "Ann sailed.", "label": 0},
    "glue_qqp": {"question1": "Why sail?", "question2": "Why row?", "label": 0},
    "glue_sst2": {"sentence": "a fine film ", "label": 1},
    "headqa_en": {"qtext": "Bones hold:", "ra": 2, "answers": [{"atext": x} for x in ("Air", "Calcium", "Tin", "Oil")]},
    "hellaswag": {
        **{
            "activity_label": "Sailing",
            "ctx_a": "[header] How to tack [title] Turn. [step] Duck.",
            "ctx_b": "the BOOM",
        },
        **{"endings": ["swings. [substeps] Wait.", "sings.", " melts.", "naps [title] Go."], "label": "0"},
    },
    "lambada_openai": {"text": "Ann waved. Bo waved back at Ann"},
    "logiqa": {"context": "All cats nap.", "question": "So?", "options": ["w", "x", "y", "z"], "label": "c\n"},
    "mathqa": {"Problem": "1 + 1 ?", "options": "a ) 1 , b ) 2 , c ) 3,000 , d ) 4 , e ) none", "correct": "b"},
    "openbookqa": {"question_stem": "Boiling makes", **_LETTERED},
    "piqa": {"goal": "Dry a {sock}", "sol1": "Soak it.", "sol2": "Hang it.", "label": 1},
    "prost": {"context": "Ann drops things.", "ex_question": "Which breaks?", "label": 3}
    | dict(zip("ABCD", ("rope", "coin", "sock", "egg"), strict=True)),
    "pubmedqa": {"CONTEXTS": ["Mice ran.", "They tired."], "QUESTION": "Do mice tire?", "final_decision": "maybe"},
    "race": {"article": "Ann sailed in the rain.", "problems": repr(_RACE)},
    "sciq": {"support": " Ice is cold.", "question": "What is cold?", "correct_answer": "ice"}
    | {"distractor1": "fire", "distractor2": "tea", "distractor3": "lava"},
    "super_glue_boolq": {"passage": "Ice floats.", "question": "does ice float", "label": 1},
    "super_glue_copa": {"premise": "Ann fell.", "question": "cause", "choice1": "It was icy.", "choice2": "She sang."}
    | {"label": 0},
    "super_glue_multirc": {"paragraph": "Ann sailed.", "question": "Who sailed?", "answer": "Ann", "label": 1},
    "super_glue_wic": {"sentence1": "Row the boat.", "sentence2": "A row.", "start1": 0, "end1": 3, "label": 0},
    "super_glue_wsc.fixed": {"text": "Ann told Bo ( twice ) that she did n't sail .", "span1_text": "Ann", "label": 1}
    | {"span2_text": "she", "span2_index": 7},
    "trivia_qa": {"question": "Who sailed?", "answer": {"value": "Ann", "aliases": ["Ann Lee", "Captain Lee"]}},
    "web_questions": {"question": "who sailed?", "answers": ["Bo", "Ann Lee", "Ann"]},
    "winogrande_xl": {"sentence": "Ann beat Bo as _ was fast.", "option1": "Ann", "option2": "Bo", "answer": "1"},
    "gsm8k": {"question": "2 boats, 600 each?", "answer": "2 * 600 = <<2*600=1200>>1200\n#### 1,200"},
    "lama_trex": {"uuid": "a", "template": "[X] lies in [Y] .", "sub_label": "Oslo", "obj_label": "Norway"},
    "nq_open": {"question": "who sailed", "answer": ["Ann Lee", "the captain"]},
}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_sets(folder, **sets):
    """A data folder with each set's rows, as every split that a set can be scored on."""
    for name, rows in sets.items():
        for split in ("validation", "test"):
            write_rows(folder / name / f"{split}.jsonl", rows)
    return folder
