// The report's charts, drawn by Plotly.

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const palette = () => [css("--blue"), css("--orange"), "#009e73", "#cc79a7", css("--muted"), "#b8a900"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const lineOf = (index) => ({ color: palette()[index % 6], dash: DASHES[index % 5], width: 2 });
const shortened = (text, most) => (text.length > most ? `${text.slice(0, most / 2)}…${text.slice(1 - most / 2)}` : text);
// Plotly reads some markup in its labels.
const label = (text, most = 60) => shortened(visible(text), most).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

// Drawn once it is in the page and near the screen.
const nearScreen = new IntersectionObserver(
  (entries) => entries.filter((each) => each.isIntersecting).forEach(({ target }) => {
    nearScreen.unobserve(target);
    Plotly.react(target, ...JSON.parse(target.figure), { displayModeBar: false, responsive: true });
  }),
  { rootMargin: "600px" },
);
let charts = [];

// Call after the page has changed. Plotly holds on to a chart until it is purged.
function drawCharts() {
  for (const box of charts.filter((each) => !each.isConnected)) {
    nearScreen.unobserve(box);
    Plotly.purge(box);
  }
  charts = [...document.querySelectorAll(".chart")];
  for (const box of charts.filter((each) => each.drawn !== each.figure)) {
    box.drawn = box.figure;
    nearScreen.observe(box);
  }
}

function chart(height, traces, { xaxis, yaxis, ...layout }) {
  const box = el("div.chart");
  const axis = { gridcolor: css("--line"), zerolinecolor: css("--muted"), automargin: true, fixedrange: true };
  box.style.height = `${height}px`;
  box.figure = JSON.stringify([traces, {
    height,
    margin: { l: 8, r: 8, t: 8, b: 8 },
    font: { color: css("--text"), family: "system-ui, sans-serif", size: 12 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hoverlabel: { bgcolor: css("--card"), font: { color: css("--text") }, namelength: -1 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", font: { size: 11 } },
    uirevision: true, // a line that the reader has hidden stays hidden
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  }]);
  box.become = (fresh) => {
    box.figure = fresh.figure;
    box.style.height = fresh.style.height;
  };
  return box;
}

// An axis of whole numbers: about five ticks, 1, 2 or 5 times a power of ten apart, and never between two numbers.
function wholeTicks(values) {
  const wanted = Math.max((Math.max(...values) - Math.min(...values)) / 6, 1);
  const power = 10 ** Math.floor(Math.log10(wanted));
  return { tick0: 0, dtick: [1, 2, 5, 10].map((each) => each * power).find((step) => step >= wanted), tickformat: ",d" };
}

const ticksFor = (values) => (values.length && values.every(Number.isInteger) ? wholeTicks(values) : {});

const interval = (bar) => figure(bar.mean) + (bar.low == null ? "" : ` [${figure(bar.low)}, ${figure(bar.high)}]`);

function resultChart(bars, range) {
  const looks = { model: ["--blue", "circle"], start: ["--orange", "square"], script: ["--muted", "diamond"] };
  const shown = bars.filter((bar) => bar.mean != null);
  const traces = shown.map((bar, at) => {
    const color = css(looks[bar.kind][0]);
    return {
      x: [bar.mean],
      y: [at],
      mode: "markers",
      marker: { color, symbol: looks[bar.kind][1], size: 11 },
      error_x: { array: [(bar.high ?? bar.mean) - bar.mean], arrayminus: [bar.mean - (bar.low ?? bar.mean)], color },
      hoverinfo: "skip",
    };
  });
  const ticktext = shown.map((bar) => `<b>${label(bar.label, 26)}</b><br>${interval(bar)} `);
  const yaxis = { range: [shown.length - 0.5, -0.5], tickvals: [...shown.keys()], ticktext, showgrid: false, zeroline: false };
  return shown.length > 0 && chart(44 * shown.length + 60, traces, { showlegend: false, xaxis: { range, title: { text: "reward, 95% interval" } }, yaxis });
}

// From 0 to all of the bars' intervals, with a margin.
function rangeOf(bars) {
  const ends = bars.flatMap((bar) => [bar.low, bar.mean, bar.high]);
  const [low, high] = [Math.min(0, ...ends), Math.max(0, ...ends)];
  const margin = (high - low || 1) * 0.08;
  return [low - margin, high + margin];
}

// Lines of one name, such as the seeds of an arm, share an entry in the legend.
function curveCard(title, lines, yaxis = {}) {
  const drawn = lines.filter((each) => each.points);
  const traces = drawn.map(({ name, run, points, index, markers }, at) => ({
    ...points,
    name: label(name),
    uid: [...`${name}/${run}`].map((char) => char.codePointAt(0)).join("-"), // Plotly puts it in selectors
    legendgroup: name,
    showlegend: drawn.findIndex((each) => each.name === name) === at,
    mode: markers || points.x.length === 1 ? "markers" : "lines",
    line: lineOf(index),
    marker: { color: lineOf(index).color, symbol: markers ? "diamond" : "circle", size: 10, line: { color: css("--text"), width: 1 } },
  }));
  if (!traces.length) return null;
  const names = new Set(drawn.map((each) => each.name));
  const [steps, values] = ["x", "y"].map((key) => traces.flatMap((trace) => trace[key]));
  const last = Math.max(...steps, 1);
  return keyed(title, el("div.card", el("h3", title), chart(250 + 14 * Math.max(names.size - 4, 0), traces, {
    showlegend: names.size > 1 || !names.has("training"),
    hovermode: "x unified",
    xaxis: { title: { text: "step" }, range: [-0.04 * last, 1.04 * last], zeroline: false, hoverformat: ",d", ...wholeTicks([0, last]) },
    yaxis: { ...(Math.max(...values) > 1 && ticksFor([0, ...values])), ...yaxis },
  })));
}

function curveCards(runs, arms) {
  const share = { tickformat: ".0%", rangemode: "tozero" };
  const armOf = (run) => arms.find((arm) => arm.runs.includes(run.name))?.name ?? run.name;
  const names = [...new Set(runs.map(armOf))];
  const across = (title, key, yaxis) => curveCard(title, runs.flatMap((run) => [
    { name: runs.length > 1 ? armOf(run) : "training", points: run.curves[key] },
    { name: `${runs.length > 1 ? `${armOf(run)}, ` : ""}held out`, points: run.held_out_curves[key], markers: true },
  ].map((line) => ({ ...line, run: run.name, index: names.indexOf(armOf(run)) }))), yaxis);
  // One card for each arm. A part has one colour in all of them.
  const within = (title, pattern, yaxis) => {
    const used = (run) => Object.keys(run.curves).filter((key) => pattern.test(key) && run.curves[key].y.some(Boolean));
    const keys = [...new Set(runs.flatMap(used))];
    const linesOf = (run) => used(run).map((key) => ({ name: key.match(pattern)[1], run: run.name, points: run.curves[key], index: keys.indexOf(key) }));
    return names.map((arm) => curveCard(
      runs.length > 1 ? `${title}: ${arm}` : title,
      runs.filter((run) => armOf(run) === arm).flatMap(linesOf),
      yaxis,
    ));
  };
  return [
    across("Reward", "reward"),
    across("Deals", "deal_rate", share),
    across("First offer, over the budget or list price", "first_offer_ratio"),
    across("Deals that are Pareto-optimal", "pareto_optimal", share),
    across("Its own points", "points"),
    across("The other side's points", "other_points"),
    across("Both sides' points together", "joint_points"),
    across("Distance from the Nash solution", "nash_distance", { rangemode: "tozero" }),
    within("Outcomes", /^outcome\/(.*)/, share),
    within("Opponents", /^opponent\/(.*)\/share$/, share),
    across("λ, the group advantage's weight", "sdpo_lambda", { range: [0, 1.05] }),
    across("The teacher's ranking (chance: 50%)", "teacher/ranking_accuracy", { ...share, range: [0, 1] }),
    across("The teacher's weight, after the guard", "teacher/weight", { rangemode: "tozero" }),
    across("The teacher's mean gap, in nats", "teacher/gap"),
    within("Where the teacher gap falls", /^teacher\/credit_share\/(.*)/, share),
    across("Reward lost in an episode, says the coach", "coach/regret", { rangemode: "tozero" }),
    within("Where the coach disagrees", /^coach\/disagreement\/(.*)/, share),
    within("Seconds in a step", /^seconds\/(.*)/, { rangemode: "tozero" }),
  ];
}
