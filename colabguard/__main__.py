import sys

from colabguard.cli import main

sys.exit(main())
