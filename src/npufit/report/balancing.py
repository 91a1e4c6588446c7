"""What `fix --inputs` did for a toolchain that quantises the model itself."""

from npufit.report.document import DETAIL, Content, Field, Section, only_in
from npufit.report.words import count
from npufit.search.result import Balancing

_WHY_NOT = {
    "small-gain": "it gains too little",
    "too-much-compute": "--max-added-compute does not allow it",
    "not-equivalent": "the outputs would move by more than rounding",
}


def balancing_section(found: Balancing | None) -> Section:
    if found is None:
        return Section([])
    if found.outcome == "too-few-samples":
        return Section([Field("Not balanced", "it takes 4 different samples or more to tell whether that gains.")])
    samples = f"{count(found.held_out, 'sample')} that fitted nothing"
    gain = f"{found.snr_db_before:.1f} dB before and {found.snr_db_after:.1f} dB after, on {samples}"
    if found.outcome == "applied":
        options = ", ".join(f"{name} = {value}" for name, value in found.options.items())
        parts: list[Content] = [
            Field("Balanced", "; ".join(found.steps) + "."),
            Field("Simulated", f"at 8 bits, {gain}. That is npufit's imitation of the toolchain with {options}."),
        ]
    else:
        parts = [Field("Not balanced", f"{_WHY_NOT[found.outcome]}. Simulated at 8 bits: {gain}.")]
    return Section([*parts, *only_in(DETAIL, [Field("", why) for why in found.dropped])])
