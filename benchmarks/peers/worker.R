# Times rstanarm or brms at default settings on a list of fits: worker.R TASK.json OUTPUT.json TOOL.
tool <- commandArgs(TRUE)[3]
suppressPackageStartupMessages(library(tool, character.only = TRUE))
options(mc.cores = parallel::detectCores())

family_of <- function(case) {
  link <- if (is.null(case$link)) "logit" else case$link
  switch(case$family,
    bernoulli = if (tool == "brms") bernoulli(link) else binomial(link),
    negative_binomial = if (tool == "brms") negbinomial() else neg_binomial_2(),
    poisson = poisson(), gamma = Gamma("log"), normal = gaussian(),
    weibull = weibull(), ordinal = cumulative(), beta = Beta(), zero_inflated_poisson = zero_inflated_poisson()
  )
}

# Each fitter does its untimed preparation, and returns the call to time.
rstanarm_fitter <- function(case, train) {
  formula <- as.formula(case$formula)
  if (case$family == "ordinal") train$y <- ordered(train$y)
  switch(case$family,
    beta = function() stan_betareg(formula, data = train, seed = case$seed, refresh = 0),
    # stan_polr has no default prior.
    ordinal = function() stan_polr(formula, data = train, prior = R2(0.25, "mean"), seed = case$seed, refresh = 0),
    function() stan_glm(formula, family = family_of(case), data = train, seed = case$seed, refresh = 0)
  )
}

brms_fitter <- function(case, train) {
  main <- if (is.null(train$died)) case$formula else sub("y", "y | cens(1 - died)", case$formula)
  further <- lapply(names(case$formulas), function(name) as.formula(paste(name, case$formulas[[name]])))
  formula <- do.call(bf, c(list(as.formula(main), family = family_of(case)), further))
  # Warm means that nothing is compiled, so each family's program is kept, with the priors of its first data set.
  file <- file.path(tools::R_user_dir("pmmstan-benchmarks", "cache"), paste0(case$family, ".rds"))
  dir.create(dirname(file), recursive = TRUE, showWarnings = FALSE)
  if (!file.exists(file)) saveRDS(brm(formula, train, chains = 0), file)
  compiled <- readRDS(file)
  function() {
    update(compiled, formula, newdata = train, recompile = FALSE, chains = 4, iter = 2000, seed = case$seed, refresh = 0)
  }
}

level_chances <- function(fit, rows) {
  draws <- as.matrix(fit)
  eta <- draws[, names(coef(fit))] %*% t(as.matrix(rows[names(coef(fit))]))
  below <- sapply(names(fit$zeta), function(cut) colMeans(plogis(draws[, cut] - eta)))
  as.vector(diff(t(cbind(0, below, 1))))
}

runs <- lapply(jsonlite::read_json(commandArgs(TRUE)[1]), function(case) {
  train <- read.csv(case$train, stringsAsFactors = TRUE)
  new <- read.csv(case$new, stringsAsFactors = TRUE)
  fitter <- get(paste0(tool, "_fitter"))(case, train)
  start <- proc.time()[["elapsed"]]
  fit <- fitter()
  fitted <- proc.time()[["elapsed"]]
  means <- if (inherits(fit, "polr")) level_chances(fit, new) else as.vector(t(colMeans(posterior_epred(fit, newdata = new))))
  list(fit = fitted - start, predict = proc.time()[["elapsed"]] - fitted, means = head(means, 20))
})
jsonlite::write_json(runs, commandArgs(TRUE)[2], auto_unbox = TRUE, digits = NA)
