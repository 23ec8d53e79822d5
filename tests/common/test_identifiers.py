from pathal.common.identifiers import IdMatcher, normalize_id


def test_normalize_id_merges_only_equivalent_spellings():
    groups = [
        ["7", "007", "7.0", "\u200b7", " 7\u00a0", "\uff17", "'007"],
        ["Case-07", "case\u20137"],
        ["70"], ["0", "000"], ["107"], ["17"], ["1.05"], ["1.5"], ["7a"],
    ]  # fmt: skip
    assert [len(set(map(normalize_id, group))) for group in groups] == [1] * len(groups)
    assert len({normalize_id(group[0]) for group in groups}) == len(groups)


def test_find_match_returns_none_for_ambiguous_or_unknown_id():
    matcher = IdMatcher(["007", "01", "001"])
    assert list(map(matcher.find_match, ["7", "01", "1", "8"])) == ["007", "01", None, None]
