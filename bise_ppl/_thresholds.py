"""The constants that decide a verdict, each with its source.

"The calibration study" is `benchmarks/calibration.py`. What it set was set on its seeds 0 and 1, and the
manual reports seed 2. Where a value is a judgement, its comment says what it trades.
"""

# The weights

# Under this Pareto k, the weights have a finite variance, and so the paper's κ is finite.
FINITE_K = 0.5
# Vehtari et al. (2024), "Pareto smoothed importance sampling", find weights usable up to this k.
USABLE_K = 0.7
# The least effective size. It puts a mean's error under a tenth of a posterior sd, and the calibration
# study's stratum "ess from 100 to 200" checks that the error bars hold there.
LEAST_ESS = 100
# From this effective size on, k may be up to USABLE_K. The study's stratum "k from 0.5 to 0.7" checks that.
AMPLE_ESS = 400
# If two groups of runs do not overlap, and each gives a target more than this effective size, the target has
# mass in both regions. The value is a judgement: a group that misses the target gives a size near 1, and one
# that covers part of it gives more than LEAST_ESS.
RIVAL_ESS = 30
# In nats. Rounding of this size in a log density changes each weight by a tenth, which starts to show beside
# the Monte Carlo error of a few thousand draws. A judgement.
COARSEST_ROUNDING = 0.1

# The runs

# A faulty run with less of the weight than this moves a mean by about a hundredth of an sd for each sd that
# it is wrong, which is under the error of 4,000 draws.
NEGLIGIBLE_SHARE = 0.01
# The default of `max_divergences`. A user who accepts more is not held to the next two.
USUAL_DIVERGENCES = 0.01
# A target leans towards a run's divergences if it raises their weight this many times, and may then give them
# only this share. Set on centred hierarchies, where it keeps the bias under about two errors.
LEANING, LEANING_DIVERGENCES = 1.25, 0.003
# Vehtari et al. (2021) advise an R-hat under this. A higher one that is under the run's limit is only noted.
MILD_RHAT = 1.01
# Float32 can round a draw just past a bound. A judgement: if more draws than this are impossible, they are
# not the model's at all.
MOST_IMPOSSIBLE = 0.01
# The nominal rate of false alarms of the test that draws are their model's. Its statistics are skewed, so the
# real rate is higher, and `benchmarks/mismatch.py` holds that under 1%. An alarm must then be confirmed, at
# this many standard errors, by a statistic that holds for any density.
SCORE_FALSE_ALARM, SCORE_CONFIRMED = 1e-5, 3.5
# In nats. A chain holds warm-up if it starts this far, plus two sds, under the least log density of later
# draws. The log density of a Cauchy posterior has so long a tail that sound chains fail once in 10,000 runs.
WARM_UP_MARGIN = 6.0

# Mass that the draws missed

# Missed mass fails a target if it moves a mean by this many of its errors, sd / √ess. The manual promises
# answers within four errors.
MOST_BIAS = 4.0
# It also does if its share of the target is over this many times 1 / √ess. That moves a probability of a half
# by 1.5 errors, and is 2.4% of the mass for 4,000 effective draws. A judgement: less would flag sound
# targets, whose tails beyond the draws the error bars already allow for.
MOST_MISSED_MASS = 1.5
# In nats: how far past the draws' largest log ratio a particle of the walk must go, for each of four counts.
# The first only keeps rounding out. The others let a few particles that went far weigh more than many that
# barely passed. `benchmarks/unseen_mass.py` checks them.
WALK_MARGINS = (0.05, 1.0, 3.0, 8.0)
# The chance that each of those counts fails a sound target. Together they fail 1 to 2% in the calibration
# study.
WALK_FALSE_ALARM = 0.004
# The walk also fails a target if its particles show, at this level of significance, this many times the mass
# beyond the draws that the error bars allow for. From the calibration study.
WALK_SIGNIFICANCE, MOST_OVER_ALLOWED = 0.01, 1.5
# More of the walk's particles than this, at points where the runs have no density, show a wider support. A
# judgement: one or two may be rounding at a bound.
MOST_OUTSIDE_SUPPORT = 0.01
# In nats: how far past the draws' largest log ratio the line scan takes mass to be unseen. Its quadrature is
# too coarse for the smooth tail just beyond the draws, which the walk measures. `benchmarks/hidden_mass.py`
# checks it.
SCAN_MARGIN = 1.0
# Among fresh draws, a peak is a spike if the scan needs cells this much finer for it than for the bulk. A
# judgement: chains whose steps suit the bulk enter wider peaks by themselves.
SPIKE_WIDTH = 0.05

# A function that `expect` is given

# It has no usable variance if this share of its second moment lies beyond the range of its values at the
# draws. Its error bar is then under half of what it should be. A lognormal whose k is near 0.5 has a share of
# 0.1.
MOST_UNSEEN_VARIANCE = 0.8
# In sds: values farther out count as if they were here. So events of a chance under 1e-12 never decide, and a
# ratio passes once its denominator is about six sds from 0. A judgement: strictly, no such ratio has a mean.
FARTHEST_VALUE = 1e6

# Evidence

# The least effective number of draws in the overlap of a bridge. On funnels and curved ridges, errors held
# down to this size, where they are 0.25 nats.
LEAST_BRIDGE_OVERLAP = 25
# Chains exchange two labels freely if under the first share of their draws has the commoner order. That is a
# half and four errors of 100 effective draws. They never do if over the second share has it, since the rest
# then moves the evidence by at most 0.01 nats. In between, the labellings cannot be counted.
LABELS_MIXED, LABELS_APART = 0.7, 0.99
# Near a bound, a density counts as a power of the distance if its exponent changes by under this share. The
# mass behind the bound is then known to about the same share, which is under the error of a bridge there.
POWER_LAW_BEND = 0.02
# Parts of a mixture with less weight than this, all together, move a 2.5% quantile by under half of its usual
# error.
NEGLIGIBLE_PARTS = 1e-3

# Transport's chains

# The least effective size of every coordinate, its spread, the log density and each mode's share. It is the
# limit of Vehtari et al. (2021). One chain in 32 that stays apart holds it near 100, however long they run.
LEAST_CHAIN_ESS = 400
# The warm-up must have lasted this many autocorrelation times. Such a time is two e-foldings, so under 1% of
# a start's offset is left.
BURN_IN = 2.5
# A mode with a smaller share of the draws does not count as one. A judgement: it is under the error of a
# share at the least effective size.
LEAST_MODE_SHARE = 0.01
# A centred hierarchy is sampled in other coordinates if the log of its scale has an sd over the first value,
# and its prior gives a value over the second share of its precision. Under either, a scale of 0 is over 10
# nats less likely than the best, for normal data in two or more groups, so the funnel's neck holds no mass.
FUNNEL_SCALE_SD, FUNNEL_PRIOR_SHARE = 0.15, 0.05


# Deletion

# A statistic has crossed a threshold when it is this many errors past it: the usual 95% interval excludes it.
CROSSING = 1.96
# A fold takes the full-data verdict if its posterior density is at most this many times the full-data one at
# every draw. Its weights then have no heavier a tail than the full-data weights, and it cannot raise the
# weight of divergent draws by more than the factor `LEANING`.
MILD_RATIO = 1.25


# Derivatives

# A slope is confirmed if finite differences of the model are within this share of it, on average over the
# draws. A judgement: it is under the Monte Carlo error of a derivative from 4,000 draws, which is 2% or more.
SLOPE_TOLERANCE = 0.01
# The tail of the slopes is fitted only where one draw holds this share of their sum of squares. A judgement:
# among 1,000 draws with a normal tail, the largest holds about 1%.
DOMINANT_SLOPE_SHARE = 0.1
