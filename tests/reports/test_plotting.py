from matplotlib.colors import to_hex

from pathal.reports.options import ReportOptions
from pathal.reports.plotting import LineStyles
from pathal.strategies import BUILT_IN


def test_line_styles_of_built_in_methods_do_not_depend_on_custom_strategies():
    for name in (name for name in BUILT_IN if "-" not in name):
        without_custom, with_custom = (
            LineStyles(x, ReportOptions()) for x in ([name], ["Custom", name])
        )
        assert without_custom[name] == with_custom[name], name


def test_line_styles_assign_unique_color_per_strategy():
    built_in = ["random", "cover", "cover-no-x", "shal", "openal", "entropy", "margin", "badge"]
    custom = [f"Custom{number}" for number in range(30)]
    styles = LineStyles(built_in + custom, ReportOptions(colours={"cover": "black"}))
    assert len({to_hex(styles[name]["color"]) for name in built_in + custom}) == len(
        built_in + custom
    )
    built_in_colors = {styles[name]["color"] for name in built_in}
    assert built_in_colors.isdisjoint(styles[name]["color"] for name in custom)
