import sys

from t5x_like.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
