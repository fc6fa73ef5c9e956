import sys

from sketch_agg.cli.main import main

sys.exit(main())
