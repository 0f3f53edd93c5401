"""How today's output must stand to what a release printed."""


def without_new_keys(value, recorded):
    if isinstance(value, dict) and isinstance(recorded, dict):
        return {key: without_new_keys(value[key], recorded[key]) for key in recorded}
    if isinstance(value, list) and isinstance(recorded, list):
        return [without_new_keys(*pair) for pair in zip(value, recorded, strict=True)]
    return value


def over_swept_domains(report, swept):
    """A recorded report of one seed, less the domains that its sweep left out."""
    for table in report["tables"]:
        table["test_domains"] = swept
        for row in table["rows"]:
            row["missing"] = [gap for gap in row["missing"] if gap["test_domain"] in swept]
            for scores in filter(None, [row, row["validation"]]):
                cells = scores["domains"] = {name: scores["domains"][name] for name in swept}
                if all(cells.values()):
                    mean = sum(cell["mean"] for cell in cells.values()) / len(cells)
                    scores["summary"]["mean"] = cells[swept[0]] | {
                        "mean": mean,
                        "by_seed": {"0": mean},
                    }
    return report
