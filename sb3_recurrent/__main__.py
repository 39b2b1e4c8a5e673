"""`python -m sb3_recurrent` is the `sb3-recurrent` command."""

from sb3_recurrent.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
