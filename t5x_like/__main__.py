import sys

from t5x_like.cli.main import program

if __name__ == "__main__":
    sys.exit(program())
