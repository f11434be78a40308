"""Run the command as `python -m fastirl`."""

from fastirl.cli import main

if __name__ == "__main__":
    main(prog_name="fastirl")
