import sys

from irlkit.cli import main

sys.exit(main())
