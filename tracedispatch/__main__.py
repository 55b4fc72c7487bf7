import sys

from tracedispatch.cli import main

sys.exit(main())
