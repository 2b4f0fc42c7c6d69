// The report's first screen: each folder's state and result, and how several of them compare.

const duration = (seconds) =>
  seconds < 90 ? `${Math.round(seconds)} s` : seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
const signed = (bar) => `${bar.mean > 0 ? "+" : ""}${interval(bar)}`;
const unbroken = (text) => el("span.unbroken", text);
const STATES = { not_begun: "waiting for the run to begin", waiting: "waiting for a server", silent: "died" };
const NOTHING_HELD_OUT = "Nothing held out has been played so far. That takes an eval_dataset, and eval_on_start for a comparison. " +
  "negotiation-trl eval can evaluate a saved model.";
const NO_SCRIPT = " No script was played against this opponent: evaluate one, and report both folders.";
const TOO_FEW = "There are too few products here for an interval, or their rewards are all alike.";
const TROUBLES = ["waiting", "stopped", "failed", "silent"];

function statusLine({ state, done, total, unit, left }) {
  const progress = unit ? `: ${done} of ${total ?? "?"} ${unit}` : "";
  return `${STATES[state] ?? state}${progress}${left == null ? "" : `, about ${duration(left)} left`}`;
}

function statusDetail({ state, reason, silence, checkpoint, folder, exists }) {
  if (state === "not_begun") {
    return `${folder} ${exists ? "has no log" : "does not exist"} yet. A run begins to write there once its model has loaded and any ` +
      "warm start is done, and this page will then follow it. If it is writing already, check the folder's name.";
  }
  if (state === "silent") {
    return `It has given no sign of life for ${duration(silence)}, so it was most likely killed. ` +
      (checkpoint ? `It can be resumed from ${checkpoint}.` : "It has no checkpoint to resume from, so it must be started again.");
  }
  if (state === "unfinished") return `It last wrote ${duration(Math.max(silence, 0))} ago. If it has stopped, the same command carries on.`;
  return reason;
}

function statusView(status) {
  const detail = statusDetail(status);
  return el(
    TROUBLES.includes(status.state) ? "div.status.notice" : "div.status",
    el("p.state", statusLine(status)),
    detail && el("p.muted", detail),
    status.unit && status.state !== "finished" && Object.assign(el("progress"), { max: status.total || 1, value: status.done }),
  );
}

const isGoing = (run) => ["running", "waiting"].includes(run.status?.state);

function verdict(run, { gain, bars: [first] }) {
  if (run.kind !== "training") return [run.worst_case ? "Mean reward " : "Reward ", unbroken(interval(first))];
  if (gain?.mean == null) return `Too early to say: held-out reward ${interval(first)}, and nothing to compare it with.`;
  const answer = gain.low == null ? "Too few products to say" : gain.low > 0 ? "Yes" : gain.high < 0 ? "No, it got worse" : "No clear change";
  return [`${answer}${isGoing(run) ? " so far" : ""}: held-out reward changed by `, unbroken(signed(gain))];
}

function aboutIntervals(run, { groups, bars }) {
  if (bars.every((bar) => bar.low == null)) return TOO_FEW;
  if (run.kind === "episodes") return `Intervals resample the ${groups} games or groups.`;
  return `Intervals resample the ${groups} groups of episodes, and say nothing of other training seeds.`;
}

const MOST_NAMED = 4; // opponents
const OWN_WEIGHTS = { initial: "initial (the model as it was before training)" };

function opponentView(run) {
  if (run.environment) return el("p.opponent", `In the environment ${run.environment}`);
  const names = run.opponent ? [run.opponent] : [...new Set(talliesOf(run).map((each) => each.opponent).filter(Boolean))];
  const more = names.length > MOST_NAMED && ` and ${names.length - MOST_NAMED} more`;
  return names.length > 0 && el("p.opponent", "Against ", names.slice(0, MOST_NAMED).map((name) => OWN_WEIGHTS[name] ?? name).join(", "), more);
}

function opponentsTable(rows) {
  const cells = (row) => [row.label, interval(row), row.deals == null ? "" : `${Math.round(100 * row.deals)}%`];
  return el("div.by-opponent", table(["Opponent, the worst first", "Reward [95% interval]", "Deals"], rows.map(cells)));
}

function audited(run, many) {
  if (run.audit_is_held_out) return `${count(many)} episodes of the last evaluation`;
  return run.audited < run.episodes ? `the latest ${count(many)} episodes` : `${count(many)} episodes`;
}

function verdictCard(run, range) {
  const findings = Object.entries(run.audit).filter(([, finding]) => finding.count);
  const hasScripts = run.results.some((result) => result.bars.some((bar) => bar.kind === "script"));
  return keyed(run.name, el(
    "article.card",
    el("h3", run.name, run.subject && el("span.muted", ` · ${run.subject}`)),
    opponentView(run),
    run.status && statusView(run.status),
    run.kind === "training" && !run.results.length && el("p", NOTHING_HELD_OUT),
    run.results.map((result, at) => [
      el("p.verdict", run.results.length > 1 && `${result.dataset}: `, verdict(run, result)),
      at === run.results.length - 1 && run.worst_case &&
        el("p.verdict", `Worst case, against ${run.worst_case.label}: `, unbroken(interval(run.worst_case))),
      resultChart(result.bars, range),
      result.bars.map((bar) => bar.unscored > 0 && el("p.notice", `${bar.label}: ${bar.unscored} unscored episodes are left out.`)),
      el("p.muted", aboutIntervals(run, result), run.audited > 0 && run.kind !== "episodes" && !hasScripts && NO_SCRIPT),
    ]),
    run.by_opponent?.length > 0 && opponentsTable(run.by_opponent),
    run.metrics && allMetrics(["Metric", "Mean [95% interval]"], [run.metrics], (metric) => [interval(run.metrics[metric])]),
    run.alerts.map((alert) => el("p.notice", `Health ${alert.level} at step ${alert.step}: ${alert.message}`)),
    findings.map(([name, finding]) => keyed(name, el(
      "details.notice",
      el("summary", `Audit: ${words(name)} in ${count(finding.count)} of ${audited(run, Math.round(finding.count / finding.rate))}`),
      finding.examples.map((example) => el("p.text", example.text)),
    ))),
    run.kind === "training" && !run.alerts.length && el("p.muted", "No health warning."),
    run.audited > 0 && !findings.length && el("p.muted", `The audit found nothing in ${audited(run, run.audited)}.`),
  ));
}

const table = (header, rows) => el(
  "div.wide-table",
  el("table", el("thead", el("tr", header.map((text) => el("th", text)))), el("tbody", rows.map((row) => el("tr", row.map((text) => el("td", text)))))),
);

// Outcomes that never happened are left out.
function allMetrics(header, metricsOfEach, cellsOf) {
  const isWorthARow = (metric) => !metric.startsWith("outcome/") || metricsOfEach.some((each) => each[metric].mean);
  const rows = Object.keys(metricsOfEach[0]).filter(isWorthARow).map((metric) => [metric, ...cellsOf(metric)]);
  return el("details.metrics", el("summary", "All metrics"), table(header, rows));
}

// A run that is still to be trained further is neither better nor worse.
function difference(arm, first) {
  const { name, baseline, difference: { reward, "reward/worst_case": worst } } = arm;
  const early = [arm, first].find((each) => !each.is_final);
  if (early) {
    const cause = early.step ? `has not finished, and its result is that of step ${early.step}` : "has no held-out result from after its training began";
    return el("p.verdict", `Too early to compare ${name} with ${baseline}: ${early.name} ${cause}.`);
  }
  const answer = reward.low == null ? "has too few products or seeds to be told from"
    : reward.low > 0 ? "is better than" : reward.high < 0 ? "is worse than" : "shows no clear difference from";
  return [
    el("p.verdict", `${name} ${answer} ${baseline}: reward `, unbroken(signed(reward))),
    worst && el("p", `Their worst cases differ by ${signed(worst)}.`),
  ];
}

// A baseline, and the arms that met the same conditions.
function differencesCard(baseline, others, named) {
  const arms = [baseline, ...others];
  const bars = arms.map((arm) => ({ ...arm.metrics.reward, label: arm.is_final ? arm.name : `${arm.name}, step ${arm.step}`, kind: arm === baseline ? "start" : "model" }));
  const header = ["Metric", baseline.name, ...others.map((arm) => `${arm.name}, difference`)];
  const cellsOf = (metric) => [interval(baseline.metrics[metric]), ...others.map((arm) => signed(arm.difference[metric]))];
  const over = arms.some((arm) => arm.seeds > 1) ? `the seeds and the ${baseline.unit}s` : `the ${baseline.unit}s`;
  return keyed(`${baseline.dataset}/${baseline.name}`, el(
    "article.card",
    named && baseline.dataset && el("h3", baseline.dataset),
    others.length ? others.map((arm) => difference(arm, baseline)) : el("p.verdict", `${baseline.name}: reward ${interval(baseline.metrics.reward)}`),
    resultChart(bars, rangeOf(bars)),
    arms.filter((arm) => arm.metrics["reward/gain"]?.mean != null)
      .map((arm) => el("p", `Training changed the reward of ${arm.name} by `, unbroken(signed(arm.metrics["reward/gain"])), ".")),
    el("p.muted", bars.every((bar) => bar.low == null) ? TOO_FEW : `Intervals cover ${over}.`, others.length > 0 && ` Differences are paired by ${baseline.unit}.`),
    allMetrics(header, arms.map((arm) => arm.metrics), cellsOf),
  ));
}

function comparisonCards({ arms, results, settings, notes }) {
  const datasets = new Set(results.map((arm) => arm.dataset).filter(Boolean));
  const baselines = results.filter((arm) => !arm.baseline);
  const othersOf = (first) => results.filter((arm) => arm.baseline === first.name && arm.dataset === first.dataset);
  const firstOf = (arm) => results.find((each) => each.dataset === arm.dataset);
  const mixed = datasets.size > 0 && results.some((arm) => !arm.dataset);
  return [
    baselines.filter((arm) => arm.seeds > 1 || othersOf(arm).length).map((arm) => differencesCard(arm, othersOf(arm), datasets.size > 1)),
    el(
      "article.card.settings",
      el("h3", "The settings that differ"),
      settings.length ? table(["Setting", ...arms.map((arm) => arm.name)], settings) : el("p", "None, apart from the seed."),
      baselines.filter((arm) => arm.obstacle).map((arm) => el("p.notice",
        `${arm.name} is not compared with ${firstOf(arm).name}, because ${arm.obstacle}. Evaluate both with the same settings to compare them.`)),
      mixed && el("p.notice", "Training runs are not compared with evaluations. Evaluate the runs' models with the same settings to compare them."),
      notes.map((note) => el("p.muted", note)),
    ),
  ];
}
