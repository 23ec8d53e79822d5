"""Generates the prose of a study's report: its captions, summary and methods."""

from collections.abc import Iterator

from pathal.common.study_format import flatten_config
from pathal.reports.cell_formatting import (
    format_amount,
    format_cost,
    format_estimate,
    format_ratio,
)
from pathal.reports.comparison import TARGET_FRACTIONS, StrategyComparison
from pathal.reports.results import StudyResults
from pathal.reports.statistics import MAX_REQUIRED_SEEDS, estimate_required_seeds
from pathal.reports.text_formatting import (
    format_count,
    format_count_range,
    format_list,
    pluralize_noun,
)

_STATISTICS_PARAGRAPHS = (
    "The area under a curve is the normalised trapezoid over the nominal budget. Differences are "
    "paired over the seeds that both strategies finished, with 95% t intervals and Holm-corrected "
    "two-sided t tests; ablations are a family of their own. Numbers are rounded last, so a "
    "difference can be off by one in its last digit. Where many methods share a panel, only the "
    "best and the control have a band.",
    "Every cost is read from the mean curve, after isotonic regression has made it non-decreasing, "
    "and is linear between rounds. A score that is not reached by the last round, or is passed in "
    "the first, gives only a bound (> or <). Brackets hold 95% intervals from a paired bootstrap "
    "over seeds (expanded percentiles), which needs four seeds or more; “at least” and “at most” "
    "give one end of an interval whose other end is such a bound. A saving is the control's cost "
    "over the strategy's, at the highest score that both reach. It is printed only where the test "
    "of the areas agrees.",
)
_CLICK_PARAGRAPH = (
    "A point counts as one click, and an outline as its vertices after it is simplified to 4 "
    "pixels, unless another tolerance is named. A click is no measure of time: finding a place and "
    "judging its class can take far longer than placing the next vertex of an outline."
)


def describe_statistics(has_clicks: bool) -> list[str]:
    """Return the paragraphs on statistical methods, and one on click counts if `has_clicks`."""
    return [*_STATISTICS_PARAGRAPHS, *[_CLICK_PARAGRAPH] * has_clicks]


def summarize_results(comparison: StrategyComparison) -> Iterator[str]:
    """Yield the paragraphs that state the conclusions of `comparison` and their limitations."""
    results, differences = comparison.results, comparison.control_differences
    control = comparison.control_name
    tested_methods = [
        name
        for name in comparison.ranking
        if name in differences and differences[name].estimate.count > 1
    ]
    if results.is_synthetic:
        yield "The data are synthetic: these results are no evidence about any strategy."
    if not differences:
        yield f"There is no verdict without {control} and another method to compare."
    elif tested_methods:
        yield from _describe_tests(comparison, tested_methods)
        if results.is_open_set:
            yield _describe_final_recall(comparison)
        yield from _describe_limitations(comparison)
    elif len(results.seeds) > 1:
        yield (
            f"There is no verdict until {control} and another method have both finished two seeds."
        )
    else:
        yield (
            "One seed cannot tell a strategy from luck: no difference is established. Run four or "
            "more."
        )
    if not tested_methods and len(comparison.ranked_methods) > 1:
        yield f"{_describe_largest_area(comparison)}."
    yield from _describe_click_cost(comparison)
    if differences_text := describe_environment_differences(results):
        yield (
            f"The runs come from different libraries or hardware ({differences_text}), which can "
            "change scores and selections."
        )
    if missing_count := sum(map(len, results.find_missing_seeds(comparison.strategies).values())):
        yield (
            f"Left out as unfinished: {format_count(missing_count, 'run')}. The ranking and the "
            "differences compare strategies within seeds, so they can disagree with the means."
        )


def _describe_tests(comparison: StrategyComparison, ranked_methods: list[str]) -> Iterator[str]:
    differences, control = comparison.control_differences, comparison.control_name
    get_display_name = comparison.options.get_display_name
    better, undecided, worse = (
        [name for name in ranked_methods if differences[name].sign == sign] for sign in (1, 0, -1)
    )
    measure = f"area under the {comparison.results.metric_label} curve on {comparison.cohort_text}"

    def format_methods(names: list[str]) -> str:
        spec = f"+z{comparison.options.score_format}"
        gains = {name: format_estimate(differences[name].estimate, spec).text for name in names}
        return format_list([f"{get_display_name(name)} ({gain})" for name, gain in gains.items()])

    if better:
        yield f"Better than {control} in {measure}: {format_methods(better)}."
        yield from _describe_saving(comparison, better[0])
        yield from _describe_best_method(comparison, *ranked_methods)
    else:
        yield (
            f"No evidence that any strategy beats {control} in {measure}. "
            f"{_describe_largest_area(comparison)}."
        )
    if worse:
        yield f"Worse than {control}: {format_methods(worse)}."
    if undecided:
        seed_count = estimate_required_seeds(differences[undecided[0]].estimate, len(differences))
        seeds_text = f"about {seed_count}" if seed_count else f"over {MAX_REQUIRED_SEEDS}"
        yield (
            f"Undecided against {control}: {format_list(list(map(get_display_name, undecided)))}. "
            f"If the difference for {format_methods(undecided[:1])} is real, a new study on fresh "
            f"seeds would need {seeds_text} of them to show it. Adding seeds to this study until p "
            "is small would make a false win likely."
        )


def _describe_saving(comparison: StrategyComparison, strategy: str) -> Iterator[str]:
    results, saving = comparison.results, comparison.estimate_cost_ratio(strategy)
    if saving and saving.ratio.value > 1:
        yield (
            f"{comparison.options.get_display_name(strategy)} reaches "
            f"{results.short_metric_label} {saving.score:{comparison.options.score_format}} with "
            f"{format_amount(saving.cost)} "
            f"{results.budget_label}, where {comparison.control_name} needs "
            f"{format_amount(saving.control_cost)}: a saving of {format_ratio(saving.ratio).text}."
        )


def _describe_largest_area(comparison: StrategyComparison) -> str:
    best, options = comparison.ranked_methods[0], comparison.options
    area = comparison.aulc[best].mean()
    return f"{options.get_display_name(best)} has the largest area ({area:{options.score_format}})"


def _describe_best_method(comparison: StrategyComparison, best: str, *others: str) -> Iterator[str]:
    get_display_name = comparison.options.get_display_name
    prefix = f"{get_display_name(best)} has the largest area"
    if tied := [name for name in others if not comparison.is_significantly_better(best, name)]:
        yield f"{prefix}, but is not shown to beat {format_list([*map(get_display_name, tied)])}."
    elif others:
        yield f"{prefix}, and beats every other method."


def _describe_final_recall(comparison: StrategyComparison) -> str:
    """Return a sentence with the mean final recall of the three best methods and the control.

    Open-set methods optimize the recall of targets, which the AULC does not measure.
    """
    curves = comparison.results.get_curves("query", "recall")
    recall = curves.iloc[:, -1].groupby("strategy").mean().sort_values(ascending=False)
    ranked_methods = [name for name in recall.index if name in comparison.methods]
    entries = [
        f"{comparison.options.get_display_name(name)} {recall[name]:.0%}"
        for rank, name in enumerate(ranked_methods)
        if rank < 3 or name == comparison.control
    ]
    return f"Targets found in the end, on average: {', '.join(entries)}."


def _describe_limitations(comparison: StrategyComparison) -> Iterator[str]:
    results = comparison.results
    units = pluralize_noun(results.task.split_unit)
    if results.has_fixed_split:
        yield (
            "All seeds share one fixed split, so this verdict holds for that split alone, and "
            f"other {units} can give another. To test over resplits, run a study with "
            "split.per_seed=true."
        )
    if comparison.cohort in results.external_cohorts:
        yield (
            f"Every seed is scored on the same {units} of {comparison.cohort}, so the intervals do "
            f"not describe other {units} from there."
        )


def _describe_click_cost(comparison: StrategyComparison) -> Iterator[str]:
    """Yield the click counts at which the best method and the control reach the target score.

    Nothing is yielded unless at least one of the counts is uncensored.
    """
    results, fraction = comparison.results, TARGET_FRACTIONS[-1]
    clicks, targets = results.get_curves("query", "clicks"), comparison.supervised_scores * fraction
    costs = {
        comparison.options.get_display_name(name): cost
        for name in (*comparison.ranked_methods[:1], comparison.control)
        if (cost := comparison.estimate_cost_to_target(name, clicks, targets))
    }
    if not any(cost.value > 0 for cost in costs.values()):
        return
    entries = [f"{name} {format_cost(cost).text}" for name, cost in costs.items()]
    text = (
        f"Clicks to reach {fraction:.0%} of the whole pool's {results.short_metric_label}: "
        f"{'; '.join(entries)}."
    )
    best_cost, *control_costs = costs.values()
    if control_costs and control_costs[0].upper[0] < best_cost.lower[0]:
        text += f" So {comparison.control_name} needed fewer."
    yield text


def describe_environment_differences(results: StudyResults) -> str:
    """List the library versions and hardware that differ between the runs; empty if none do."""
    environments = list(map(flatten_config, results.metadata.environments))
    entries = []
    for key in dict.fromkeys(key for environment in environments for key in environment):
        values = list(dict.fromkeys(str(env.get(key, "none")) for env in environments))
        if len(values) > 1:
            entries.append(f"{key.partition('.')[2] or key}: {format_list(values)}")
    return "; ".join(entries)


def describe_study_design(comparison: StrategyComparison) -> str:
    """Return the methods paragraph on the study's strategies, seeds, budgets, split and data."""
    results = comparison.results
    facts, budgets = results.facts, results.budgets
    seed_counts = comparison.aulc.count().loc[lambda counts: counts > 0]
    sentences = [
        f"pathal ran {format_count(len(seed_counts), 'strategy')} on {results.dataset_name} "
        f"(learner {facts['learner']}, preset {facts['preset']}) over "
        f"{format_count_range(list(seed_counts), 'paired seed')}, for "
        f"{format_count(len(budgets), 'round')} from {budgets.iloc[0]:,.0f} to "
        f"{budgets.iloc[-1]:,.0f} {results.budget_label}."
    ]
    if excluded := [name for name in results.strategies if name not in comparison.strategies]:
        sentences.append(f"This report and its corrections leave out {format_list(excluded)}.")
    if results.config:
        sentences += _describe_protocol(results)
    if results.is_open_set and len(target_ratio := results.get_values("query", "target_ratio")):
        targets = ", ".join(results.list_classes("query", "recall"))
        sentences.append(f"The targets ({targets}) are {target_ratio.mean():.1%} of the pool.")
    if facts.get("source"):
        sentences.append(f"Data: {facts['source']}")
    return " ".join(sentences)


def _describe_protocol(results: StudyResults) -> Iterator[str]:
    facts, config = results.facts, results.config
    units = pluralize_noun(results.task.split_unit)
    yield "Within a seed, strategies share the split, the first labelled set and the first model."
    if config.get("budget.first", "random") != "random":
        yield f"The first labelled set was chosen by {config['budget.first']}."
    if sizes := [f"{name} {size['units']:,}" for name, size in facts.get("sizes", {}).items()]:
        yield f"The split, in {units}: {', '.join(sizes)}."
    if config.get("split.per_seed"):
        yield f"Each seed draws its own split, so the intervals describe resplits of these {units}."
    else:
        yield "All seeds use one split."
    if config.get("segmentation.true_mask_filter"):
        yield (
            "Label leak, as in SHAL: every strategy sees only the pool tiles whose true mask is "
            "at most half background."
        )
    if "runtime.precision" in config:
        yield f"Precision was {config['runtime.precision']} on {config['runtime.device']}."
    if config.get("replay"):
        yield "The selections were replayed from another study."
    yield from facts.get("notes", [])
