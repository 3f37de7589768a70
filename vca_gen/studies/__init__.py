"""The first release kept these modules here. Their old names still import them."""

import importlib
import sys

for _old, _new in {
    "bench": "bench.run",
    "contenders": "bench.contenders",
    "timing": "bench.timing",
    "compare": "comparison.run",
    "compare_report": "comparison.report",
    "contrast_maps": "inspection.contrast_maps",
    "demo": "api.demo",
}.items():
    globals()[_old] = sys.modules[f"{__name__}.{_old}"] = importlib.import_module(f"vca_gen.{_new}")
