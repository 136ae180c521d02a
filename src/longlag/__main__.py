"""`python -m longlag`, the same as the `longlag` command."""

import sys

from longlag.cli import main

sys.exit(main())
