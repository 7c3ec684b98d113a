"""The code that measures. Formatting is outside this package, so that changing a table outdates no result."""

from benchmarks.suites import calls, coverage, designs, engines, first_fits, rivals, scale, speed

SUITES = {
    module.SUITE.name: module.SUITE for module in (rivals, designs, coverage, first_fits, speed, engines, scale, calls)
}
