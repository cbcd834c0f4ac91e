"""`python -m tutti` is the `tutti` command."""

from tutti._command import main

if __name__ == "__main__":
    main()
