"""Every limit that decides whether a result is right, each with its reason. Commands have none of their own.

An error is the norm of a difference over the norm of the reference, unless it says otherwise.
"""

from dataclasses import dataclass

from npufit.rules.schema import Precision

# Is the output usable? These hold whatever the precision, for each part of an output by itself.

CLOSE_ERROR = 0.1  # 20 dB, which is what a good 8-bit model keeps
# 6 dB. Healthy 8-bit networks can end a quarter off, and all zeros are 100% off.
RUINED_ERROR = 0.5
# No usual threshold on a score is as low, so a probability that moves by less changes no decision.
NEGLIGIBLE_PROBABILITY = 0.05
# A quantised reference is itself no more exact than its step, and two healthy kernels differ by up to this many.
NEGLIGIBLE_STEPS = 3
# Values that differ by less than this share are a near tie, and either choice between them is usable.
NEAR_TIE = 0.05

# What counts as a part of a tensor.

PART_SCALE_GAP = 8  # beside values this many times larger, others keep 5 of their 8 bits at most
FEWEST_IN_PART = 4  # fewer values are that much smaller than the rest by chance
NUMERICAL_ZERO = 1e-6  # of the tensor's peak: what float32 leaves of a sum that should be zero


# Is a layer at fault? Its error is set against what its precision explains.


@dataclass(frozen=True)
class Rounding:
    relative: float  # of each value
    table: float  # the error of an approximated function, as a share of its largest result
    negligible: float  # an error that any short run of layers has, and that so tells nothing
    steps: int = 0  # from zero to the largest value, in fixed point
    weight_steps: int = 0


ROUNDING: dict[Precision, Rounding] = {
    "float32": Rounding(1e-5, 1e-4, 1e-4),  # a sum of thousands of terms, in another order
    "float16": Rounding(1e-3, 4e-3, 4e-3),  # its last bit is worth 2^-10
    # 16-bit kernels give up some bits of their weights, so that sums do not overflow.
    "int16": Rounding(1e-3, 5e-3, 4e-3, 2**14, 2**11),
    "int8": Rounding(1e-3, 1e-2, 0.03, 127, 127),
}
FLOAT16_FLUSHED = 3e-5  # float16 loses digits below 6e-5, and some devices flush such values to zero
OUTLIER = 6.0  # standard deviations, which noise reaches in one of 500 million values
DEEP_FROM_OPERATORS = 12  # from here on errors have long tails, which a few trials do not show
SURE_FROM_SCORE = 3  # times the most that the trials explain: those tails stay below it
# The test replays the model many times. Of more samples it takes those furthest off, and the result says so.
MOST_JUDGED_SAMPLES = 32
FEWEST_WITNESSES = 3  # layers whose noise shows a precision. Fewer may as well be faults
# A device may be noisier than its precision. Once this many kinds of operator have run, the noise that most of them
# show is taken as its own, with room for those above the median, but never so much that it covers a plain fault.
OPERATORS_FOR_USUAL_SCORE, TIMES_THE_USUAL_SCORE, LOUDEST_USUAL_SCORE = 5, 4, 12.0
HIDES_A_FAULT = 0.05  # noise this loud would cover a small fault, so a pass with it is no evidence against a rule

# Is one error larger than another?

CLEARLY_MORE = 1.5  # times: more than the same error varies by, when the layers around it change
FAR_MORE = 3  # times: more than the noise of two healthy builds of one model differs by
# Does a second reference agree with the device? Then it leaves at most this share of the error.
SECOND_OPINION_LEAVES = 0.3

# Has garbage reached a layer? After a fault, its input or result is garbage beyond these multiples of the size that it
# should have. No device has made room for much more, and far less is lost to its rounding.
GARBAGE_BELOW, GARBAGE_ABOVE = 1 / 64, 4

# Two results of ONNX Runtime

# One layer's rounding, as a share of a value plus the typical size of its neighbours, by bytes per value. Sums of
# thousands of terms in another order stay below these.
LAYER_ROUNDING = {2: 8e-3, 4: 5e-5, 8: 1e-11}
# Each addition rounds, so a sum of more terms than this may be off by more, with the root of their number.
LONG_SUM = 4096
# A whole network may gather this many times one layer's rounding.
NETWORK_ROUNDINGS = 10
# Among hostile values, the typical size is that of ordinary results. A value may also be off by what the original
# moves when its inputs move by this share of a layer's rounding, which covers a sum that cancels.
NUDGE = 1 / 16
# In the tails of a function, only this share of that typical size counts. That leaves a few last bits of 1.
TAIL_SHARE = 1 / 32
# ONNX Runtime computes a probability to a few bits below 1, however small it is.
FINEST_PROBABILITY = 1e-6
# A range that samples are to show must hold this many times what they reach, for the inputs that they do not show.
RANGE_MARGIN = 2
# In the device's precision a new form may be this far off, which leaves room for a few such within CLOSE_ERROR, or
# this many times as far as what it replaces, since it rounds several tensors where that rounded one.
MOVE_ERROR, MOVE_FACTOR = 0.06, 4
# Beyond this share of a value plus the typical size, an approximation is another function.
APPROXIMATION = 0.1
# Values from this size up are sentinels if they stand this many times above all others, as a mask's -10000 does.
SENTINEL_FROM, SENTINEL_GAP = 1e4, 100
# A step, with room for the rounding of the scale that it is multiplied by.
ONE_STEP = 1.001
