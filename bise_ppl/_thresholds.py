"""The constants that decide a verdict, each with its source.

"The calibration study" is `benchmarks/calibration.py`. Values that come from it were chosen on its seeds 0
and 1, and the manual reports seed 2. Where a value is a judgement, its comment gives the trade-off. A draw's
"log ratio" is the log of the target's density over the runs' density there.
"""

# The weights

# Under this Pareto k, the weights have a finite variance, and so the paper's κ is finite.
FINITE_K = 0.5
# Vehtari et al. (2024), "Pareto smoothed importance sampling", find weights usable up to this k.
USABLE_K = 0.7
# The weights' tail is taken not to be Pareto if k falls by more than STEP_IN_TAIL when it is fitted again to
# the tail's top quarter. That quarter must have at least SHORTEST_UPPER_TAIL draws, so that such a fall is
# about three standard errors for a true k of 1. The calibration study's two-mode family has such tails,
# though its weights are bounded.
STEP_IN_TAIL, SHORTEST_UPPER_TAIL = 0.75, 40
# A target needs at least this effective sample size. It puts a mean's error under a tenth of a posterior sd,
# and the calibration study's stratum "ess from 100 to 200" checks that the error bars hold at this size.
LEAST_ESS = 100
# Above this effective size, k may be as high as USABLE_K instead of FINITE_K. The calibration study's stratum
# "k from 0.5 to 0.7" checks that the error bars hold there.
AMPLE_ESS = 400
# A target fails if two groups of runs cover separate regions, and each gives it more than this effective
# size, since it then has mass in both. The value is a judgement: a group that misses the target gives an
# effective size near 1, and a group that covers part of the target gives more than LEAST_ESS.
RIVAL_ESS = 30
# The most rounding error allowed in a log density, in nats. It changes each weight by a tenth, which starts
# to show beside the Monte Carlo error of a few thousand draws. The value is a judgement.
COARSEST_ROUNDING = 0.1

# The runs

# A faulty run is tolerated if it has less than this share of a target's weight. It then moves a mean by about
# a hundredth of an sd for each sd by which it is wrong, which is under the error of 4,000 draws.
NEGLIGIBLE_SHARE = 0.01
# The default of `max_divergences`. If the user accepts a larger share of divergences, the limits LEANING and
# LEANING_DIVERGENCES do not apply.
USUAL_DIVERGENCES = 0.01
# A target leans towards a run's divergent draws if it multiplies their weight by more than LEANING. It then
# fails if they hold more than LEANING_DIVERGENCES of its weight. Both values were set on centred hierarchies,
# where they keep the bias under about two standard errors.
LEANING, LEANING_DIVERGENCES = 1.25, 0.003
# Vehtari et al. (2021) advise an R-hat under this value. A higher R-hat that is still under the run's limit
# earns a note, and does not fail the run.
MILD_RHAT = 1.01
# Float32 can round a draw just past a bound, where its density is zero. If more than this share of the draws
# have zero density, the draws are taken not to come from the model at all. The value is a judgement.
MOST_IMPOSSIBLE = 0.01
# SCORE_FALSE_ALARM is the nominal rate of false alarms in the test that draws come from their model. The
# test's statistics are skewed, so the real rate is higher, and `benchmarks/mismatch.py` checks that it is
# under 1%. An alarm must then be confirmed, at SCORE_CONFIRMED standard errors, by a second statistic that is
# valid for any density.
SCORE_FALSE_ALARM, SCORE_CONFIRMED = 1e-5, 3.5
# A chain is taken to include warm-up if its first log density is this many nats, plus two sds, under the
# lowest log density of later draws. Even so, sound chains on a Cauchy posterior fail once in 10,000 runs,
# because its log density has such a long tail.
WARM_UP_MARGIN = 6.0

# Mass that the draws missed

# A target fails if mass that the draws missed would move a mean by this many standard errors, sd / √ess. The
# value is 4 because the manual promises answers within four standard errors.
MOST_BIAS = 4.0
# A target also fails if the missed share of its mass is over this many times 1 / √ess. Such a share moves a
# probability of a half by 1.5 standard errors, and is 2.4% of the mass for 4,000 effective draws. The value
# is a judgement: a lower limit would flag sound targets, whose error bars already allow for the tails beyond
# the draws.
MOST_MISSED_MASS = 1.5
# The probe's walk moves some draws (its particles) by short chains on the target. For each of these margins,
# in nats, it counts the particles whose final log ratio exceeds the largest among the draws by that margin.
# The first margin only excludes rounding error. With the others, a few particles that went far are stronger
# evidence than many that barely passed. `benchmarks/unseen_mass.py` checks the margins.
WALK_MARGINS = (0.05, 1.0, 3.0, 8.0)
# The nominal rate of false alarms in the test of the count at each of the WALK_MARGINS. The real rate is
# lower: the four tests together fail about 0.1% of the sound targets in the calibration study.
WALK_FALSE_ALARM = 0.004
# The walk also fails a target if its particles show, at the level WALK_SIGNIFICANCE, that the mass beyond the
# draws is over MOST_OVER_ALLOWED times what the error bars allow for. Both values come from the calibration
# study.
WALK_SIGNIFICANCE, MOST_OVER_ALLOWED = 0.01, 1.5
# The test at WALK_SIGNIFICANCE always allows a mass of this many times 1 / √ess, which moves a probability of
# a half by one standard error. On the calibration study's families, with exact draws in place of the
# particles, this allowance cut the walk's false alarms from 0.38% to 0.12% and left the coverage as it was.
HARMLESS_MASS = 0.5
# The target's support counts as wider than the runs' if more than this share of the walk's particles end
# where the runs have no density. The value is a judgement: one or two particles may get there by rounding at
# a bound.
MOST_OUTSIDE_SUPPORT = 0.01
# The probe's scan along lines counts mass as unseen only where the log ratio is this many nats above the
# draws' largest. The scan's quadrature is too coarse for the smooth tail just beyond the draws, which the
# walk measures instead. `benchmarks/hidden_mass.py` checks the value.
SCAN_MARGIN = 1.0
# The scan's quadrature refines its cells around a peak. When fresh draws are probed, the peak counts as a
# spike if its cells are under this fraction of the width of those in the bulk. The value is a judgement:
# chains whose steps suit the bulk enter wider peaks by themselves.
SPIKE_WIDTH = 0.05

# A quantity beyond the draws: a site, or a function that `expect` is given

# The quantity has no usable variance if this share of its second moment lies beyond the range of its values
# at the draws. Its error bar is then under half of what it should be. For comparison, a lognormal whose k is
# near 0.5 has a share of 0.1.
MOST_UNSEEN_VARIANCE = 0.8
# MOST_UNSEEN_VARIANCE applies only if less than this share of the mass lies beyond that range, since more
# mass is a second mode and not a tail. The value is a judgement: a tail that 1,000 draws did not reach holds
# about 0.1%, and a mirror image of the posterior holds half.
MOST_TAIL_MASS = 0.05
# The quantity's values are capped at this many sds beyond their range at the draws. So events with a chance
# under 1e-12 never decide the verdict, and a ratio passes once its denominator is 5.5 sds from 0. The
# value is a judgement, since strictly no such ratio has a mean.
FARTHEST_VALUE = 1e6

# Evidence

# Bridge sampling needs at least this many effective draws in the overlap of the posterior and the proposal.
# On funnels and curved ridges, its standard errors held down to this size, where they are 0.25 nats.
LEAST_BRIDGE_OVERLAP = 25
# These two limits detect label switching. They apply to the share of draws in which two components of a
# mixture are in their more common order. Under LABELS_MIXED, the chains swap the two labels freely: 0.7 is a
# half plus four standard errors at 100 effective draws. Over LABELS_APART, the chains are taken never to swap
# them, since the remaining draws move the log evidence by at most 0.01 nats. In between, we cannot tell how
# many labellings the draws cover.
LABELS_MIXED, LABELS_APART = 0.7, 0.99
# Near a bound, a density counts as a power of the distance to the bound if its exponent changes by less than
# this fraction. The mass behind the bound is then known to about the same fraction, which is under the error
# of bridge sampling there.
POWER_LAW_BEND = 0.02
# In a mixture of targets, some targets may be ignored if their total weight is under this value, because they
# move a 2.5% quantile by under half of its usual standard error.
NEGLIGIBLE_PARTS = 1e-3

# Transport's chains

# The chains must reach this effective size for every coordinate, each coordinate's spread, the log density
# and each mode's share. It is the limit of Vehtari et al. (2021). If one chain in 32 stays apart from the
# others, the effective size stays near 100 however long they run.
LEAST_CHAIN_ESS = 400
# The warm-up must have lasted this many autocorrelation times. An offset shrinks by a factor of e² in each
# autocorrelation time, so under 1% of a chain's starting offset is then left.
BURN_IN = 2.5
# A cluster with less than this share of the draws does not count as a mode. The value is a judgement: it is
# under the standard error of a share at an effective size of LEAST_CHAIN_ESS.
LEAST_MODE_SHARE = 0.01
# A centred hierarchy is reparameterised if the log of its scale has an sd over FUNNEL_SCALE_SD, and the prior
# supplies over FUNNEL_PRIOR_SHARE of the precision of a group's value. Under either limit, a scale of 0 is
# over 10 nats less likely than the best scale, for normal data in two or more groups, so the funnel's neck
# holds no mass.
FUNNEL_SCALE_SD, FUNNEL_PRIOR_SHARE = 0.15, 0.05
# A funnel's neck is where the posterior is under this fraction of its usual width. A leapfrog step is
# unstable if it is over twice the local width, so the usual steps of half an sd or more cannot enter a neck.
NECK_WIDTH = 0.2
# A neck is acted on if missing all of it would move the variance of the funnel's scale by this many standard
# errors. The value is a judgement. With a limit of 1, most folds of NumPyro's example `ucbadmit` had such a
# neck, and took 20 times as long.
NECK_BIAS = 2.0


# Deletion

# A statistic has crossed a threshold when it is this many standard errors past it, so that the usual 95%
# interval excludes the threshold.
CROSSING = 1.96
# A fold inherits the verdict of the full-data target if its posterior density is at most this many times the
# full-data density at every draw. The fold's weights then have no heavier a tail than the full-data weights.
# The limit is no larger than `LEANING`, so such a fold cannot fail for favouring divergent draws.
MILD_RATIO = 1.25


# Derivatives

# A slope is confirmed if finite differences of the model agree with it to within this relative error, on
# average over the draws. The value is a judgement: it is under the Monte Carlo error of a derivative from
# 4,000 draws, which is 2% or more.
SLOPE_TOLERANCE = 0.01
# A Pareto k is fitted to the draws' slopes only if a single draw holds this share of their sum of squares.
# The value is a judgement: among 1,000 draws with a normal tail, the largest holds about 1%.
DOMINANT_SLOPE_SHARE = 0.1
