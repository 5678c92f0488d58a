import sys

from ftrun.launcher.main import main

if __name__ == "__main__":
    sys.exit(main())
