import sys

from ftrun.ctl.main import main

if __name__ == "__main__":
    sys.exit(main())
