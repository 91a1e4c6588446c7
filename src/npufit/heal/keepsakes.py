"""What a run leaves behind besides the model: a reproducer for each fault, and rules for next time."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from npufit.check.learning import Example, learn
from npufit.errors import InputError
from npufit.graph import Graph
from npufit.heal.faults import Fault, Proof, ops_at
from npufit.heal.forms import Change
from npufit.heal.measuring import Measurement
from npufit.reduce.bundle import write_bundle
from npufit.reduce.folder import check_folder
from npufit.targets.schema import Rule
from npufit.targets.target import Target
from npufit.toolchains.seam import Toolchain


def write_reproducer(root: Path, fault: Fault, proof: Proof, toolchain: Toolchain, target: Target) -> Path:
    """Named after its content, so that it replaces nothing but an untouched copy of itself."""
    piece = proof.piece
    words = [*(op.type for op in itertools.islice(piece.graph.ops(), 3)), fault.kind, piece.digest[:6]]
    stem = re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower())
    for serial in itertools.count():
        folder = root / (f"{stem}-{serial}" if serial else stem)
        with suppress(InputError):
            check_folder(folder)
            break
    kind = "hang" if proof.outcome.status == "timeout" else fault.kind
    write_bundle(folder, piece.graph, piece.feeds, kind, proof.outcome, toolchain, target, synthetic=piece.synthetic)
    return folder


def learned_rules(
    start: Graph, faults: Sequence[Fault], changes: Sequence[Change], best: Measurement, **fields: object
) -> list[Rule]:
    """A rule for each fault that names its cure. What ran well in `best` keeps the rules from saying too much."""
    spoiled = {name for symptom in best.symptoms for name in symptom.site}
    ran_well = [] if best.has_crashed else [op for op in best.graph.ops() if op.name not in spoiled]
    rules: dict[str, Rule] = {}
    for kind in ("wrong-result", "crash", "fallback"):
        sites = [(fault, site) for fault in faults if fault.kind == kind for site in fault.sites]
        failing = [Example(*ops_at(start, site)) for _, site in sites]
        types = {link.op for example in failing for link in example.links}
        healthy = [Example(op) for op in ran_well if op.type in types]
        healthy += [Example(one, op) for op in ran_well if op.type in types for one in op.producers if one in ran_well]
        for lesson in learn(failing, healthy):
            covered = [sites[index] for index in lesson.covered]
            chains = [change.cure.chain for change in changes if (change.fault, change.site) in covered]
            cures = [rewrite.id for chain in chains for rewrite in chain.rewrites]
            # `fix` may start at any operator of a pattern, so each gets a form that was right in small.
            for fault in dict.fromkeys(fault for fault, _ in covered if chains):
                cures += {form.anchor: form.rewrite for form in reversed(fault.forms) if not form.is_on_cpu}.values()
            rule = lesson.rule("learned", kind, rewrites=list(dict.fromkeys(cures)), **fields)  # type: ignore[arg-type]
            rules[rule.id] = rule
    return list(rules.values())
