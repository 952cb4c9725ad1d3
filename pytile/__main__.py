import sys

from pytile.cli import main

sys.exit(main())
