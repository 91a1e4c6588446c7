"""Fits the estimate's constants to ST's published times and memory, and scores it on families left out of the fit.

python -m benchmarks.fit_estimate SHARED [--chip stm32n6] [--write] [--aside] [--rows]

SHARED is the folder of NPUFIT_SHARED. --write puts the constants into performance.toml. One family for each chip took
no part in choosing the formulas, and takes none in the fit: --aside scores it.
"""

import argparse
import math
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import tomlkit
from msgspec import structs
from scipy import stats
from scipy.optimize import least_squares

from benchmarks.estimate import observations
from npufit.estimation.memory import allocated_bytes
from npufit.estimation.pricing import task_ms
from npufit.rules.performance import overlaid
from npufit.rules.target import resolve

ASIDE = {"stm32n6": "yolox", "stm32mp25": "ssd"}
# The free constants. Each starts from a value of the datasheet or the compiler, and is weakly held to it.
STARTS = {
    "stm32n6": {
        "npu.launch_us": 20,
        "npu.gmacs": 144,
        "npu.pointwise_gmacs": 72,
        "npu.stride_factor": 4,
        "npu.serial": 0.2,
        "npu.move_ns": 0.5,
        "memory.weights_gbps": 0.4,
        "hybrid_us": 100,
        "hybrid_ns": 1,
        "cpu.gmacs": 1,
        "cpu.move_ns": 8,
        "cpu.function_ns": 60,
    },
    "stm32mp25": {"npu.gmacs": 300, "npu.write_ns": 1, "gpu.launch_us": 50, "gpu.gmacs": 10, "gpu.write_ns": 5},
}
HOLD = 0.15  # moving a constant by a factor of e costs as much as missing one model by 15%
COVERED = 0.9


@cache
def built_in(chip, sdk):
    return resolve(chip, sdk).performance


def changes(values):
    nested = {}
    for key, value in values.items():
        table, _, name = key.rpartition(".")
        (nested.setdefault(table, {}) if table else nested)[name] = float(value)
    return nested


def log_errors(chip, values, seen):
    constants = {sdk: overlaid(built_in(chip, sdk), changes(values)) for sdk in {one.sdk for one in seen}}
    times = (
        one.other_ms + sum(count * task_ms(task, constants[one.sdk]) for task, count in one.tasks.items())
        for one in seen
    )
    return np.log(np.fromiter(times, float) / [one.ms for one in seen])


class TimeFit:
    def __init__(self, chip, seen):
        self.chip, self.seen = chip, [one for one in seen if one.ms]
        self.families = sorted({one.family for one in self.seen if one.is_whole} - {ASIDE[chip]})
        self.fits = {}

    def without(self, *families):
        """The constants that fit all other families."""
        key = frozenset({*families, ASIDE[self.chip]})
        if key not in self.fits:
            self.fits[key] = self._fit([one for one in self.seen if one.family not in key])
        return self.fits[key]

    def errors(self, family, *also_left_out):
        whole = [one for one in self.seen if one.family == family and one.is_whole]
        return list(zip(whole, log_errors(self.chip, self.without(family, *also_left_out), whole)))

    def spread(self, *left_out):
        """The factor that should cover nine in ten models of a new family, by the errors of each family left out.

        Each family is one sample, however many sizes of it were timed, and Student's t allows for how few there are.
        """
        families = [self.errors(family, *left_out) for family in self.families if family not in left_out]
        variance = np.mean([np.mean([error**2 for _, error in family]) for family in families])
        return math.exp(stats.t.ppf((1 + COVERED) / 2, len(families)) * math.sqrt(variance))

    def _fit(self, seen):
        names, start = list(STARTS[self.chip]), np.log(list(STARTS[self.chip].values()))
        weights = np.sqrt([one.weight for one in seen])

        def residuals(logs):
            errors = log_errors(self.chip, dict(zip(names, np.exp(logs))), seen)
            # Beyond some 20% an error counts linearly, so that one odd build does not steer the fit.
            softened = np.sign(errors) * 0.2 * np.sqrt(2 * (np.sqrt(1 + (errors / 0.2) ** 2) - 1))
            return np.concatenate([weights * softened, HOLD * (logs - start)])

        highest = [0 if name.endswith("serial") else np.inf for name in names]
        found = least_squares(residuals, start, bounds=(-np.inf, highest), diff_step=1e-3, ftol=1e-3, max_nfev=15)
        return dict(zip(names, np.exp(found.x)))


def memory_error(seen, slack):
    memory = structs.replace(built_in("stm32n6", seen.sdk).memory, slack=slack)
    return math.log((allocated_bytes(seen.live_bytes, memory) + seen.external_bytes) / seen.activation_bytes)


def fit_slack(seen):
    return min(np.arange(1, 4, 0.05).tolist(), key=lambda slack: sum(abs(memory_error(one, slack)) for one in seen))


def show(title, scored, with_rows):
    """`scored` holds an observation, its error as a logarithm, and the stated range's factor or None."""

    def line(label, rows):
        text = f"  {label:24} {len(rows):3} models, median error {median(abs(math.expm1(row[1])) for row in rows):4.0%}"
        inside = sum(abs(error) <= math.log(spread) for _, error, spread in rows if spread)
        print(text + (f", {inside} inside the range" if rows[0][2] else ""))

    print(title)
    for family in dict.fromkeys(one.family for one, _, _ in scored):
        line(family, rows := [row for row in scored if row[0].family == family])
        for one, error, spread in rows if with_rows else ():
            print(f"      {math.expm1(error):+5.0%}  x{spread or 1:.2f}  {one.origin:8} {one.name}")
    line("all but single layers", real := [row for row in scored if row[0].family != "one layer"])
    line("of those, the real files", [row for row in real if row[0].origin == "file"])


def write(chip, values):
    target = resolve(chip)
    path = target.vendor.folder / "rules" / target.family_name / "performance.toml"
    document = tomlkit.parse(path.read_text())
    first = document["performance"][0]["set"]
    for key, value in values.items():
        table, _, name = key.rpartition(".")
        (first[table] if table else first)[name] = float(f"{value:.3g}")
    path.write_text(tomlkit.dumps(document))


def run(chip, seen, arguments):
    fit = TimeFit(chip, seen)
    families = [ASIDE[chip]] if arguments.aside else fit.families
    scored = [(one, error, fit.spread(family)) for family in families for one, error in fit.errors(family)]
    show(f"{chip}, time, each family left out of the fit and of its range", scored, arguments.rows)
    values = fit.without() | {"spread": fit.spread()}
    if sized := [one for one in seen if one.activation_bytes]:
        known = [one for one in sized if one.family != ASIDE[chip]]
        scored = [
            (one, memory_error(one, fit_slack([other for other in known if other.family != one.family])), None)
            for one in sized
            if (one.family == ASIDE[chip]) == arguments.aside
        ]
        show(f"{chip}, activation memory, each family left out of the fit", scored, arguments.rows)
        values["memory.slack"] = fit_slack(known)
    print("Constants: " + ", ".join(f"{name} {value:.3g}" for name, value in values.items()))
    if arguments.write:
        write(chip, values)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--chip", choices=list(STARTS))
    for flag in ("--write", "--aside", "--rows"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    for chip in [arguments.chip] if arguments.chip else STARTS:
        run(chip, getattr(observations, chip)(arguments.shared), arguments)


if __name__ == "__main__":
    main()
