"""python -m tools.families [FAMILY ...]"""

import argparse
import sys
import traceback
from collections import Counter
from pathlib import Path

import transformers as tf

from tools.families import compare, page, tiny


def main():
    parser = argparse.ArgumentParser(description="Compare attnspec.hf.apply(model) with eager attention.")
    parser.add_argument("families", nargs="*", help="model types; all of them by default")
    parser.add_argument("--traceback", action="store_true", help="print where each error came from")
    parser.add_argument("--page", type=Path, help="write the list of families to this file")
    options = parser.parse_args()
    if unknown := sorted(set(options.families) - set(tiny.families())):
        parser.error(f"transformers {tf.__version__} has no model for {unknown}")
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    results = []
    for family in options.families or sorted(tiny.families()):
        result, error = compare.compare(family)
        results.append(result)
        print(f"{result.outcome:9} {family}: {result.detail[:300]}", flush=True)
        if options.traceback and error:
            traceback.print_exception(error, file=sys.stdout)
    counts = Counter(result.outcome for result in results)
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in compare.OUTCOMES))
    if options.page:
        page.write(options.page, results)
    return bool(counts[compare.DIFFERENT] or counts[compare.FAILING])


sys.exit(main())
