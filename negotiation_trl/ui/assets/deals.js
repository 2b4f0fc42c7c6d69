// An episode as a chart: its prices between the cost and the budget, or its proposals against the Pareto frontier.

const ROLES = ["buyer", "seller"];
const isDeal = (turn) => turn.action?.startsWith("[DEAL]");
// Only a last reply can be the invalid one that ended an episode. These two outcomes are no reply's doing.
const endedIt = (episode, turn) => Boolean(turn.invalid) && turn === episode.turns.at(-1) && !["unscored", "context_full"].includes(episode.outcome);
const amount = (value) => (Number.isInteger(value) ? `${value}` : value.toFixed(2));
const money = (value, { currency }) => `${currency}${amount(value)}`;

function dealOf(episode) {
  if (episode.prices?.deal) return ` at ${money(episode.prices.deal, episode)}`;
  if (!episode.frontier?.deal) return "";
  const [buyer, seller] = episode.frontier.deal.map(amount);
  return ` at ${buyer} points to ${seller}, ${episode.pareto_optimal ? "" : "not "}Pareto-optimal`;
}

// The charts of a group's episodes, on one scale.
function dealCharts(episodes) {
  if (episodes[0].prices) return episodes.map((episode) => priceChart(episode, priceScale(episodes)));
  return episodes.map((episode) => episode.frontier && frontierChart(episode));
}

// An invalid reply takes the place of the valid one that should have come.
function inRounds(turns) {
  let valid = 0;
  return turns.map((turn) => ({ ...turn, round: 1 + (turn.invalid ? valid : valid++) / 2 }));
}

function priceScale(episodes) {
  const turns = episodes.flatMap((episode) => inRounds(episode.turns));
  const allowed = [...episodes.flatMap(({ prices }) => [prices.cost, prices.budget]), ...turns.map((turn) => turn.price).filter(Boolean)];
  // An absurd price would flatten all the others, so it is drawn at the edge.
  const ceiling = 2 * Math.max(...allowed);
  const prices = [...allowed, ...turns.filter((turn) => turn.refused_price).map((turn) => Math.min(turn.refused_price, ceiling))];
  const [low, high] = [Math.min(...prices), Math.max(...prices)];
  const margin = (high - low || high) * 0.2;
  return { prices, ceiling, range: [low - margin, high + margin], rounds: Math.max(...turns.map((turn) => turn.round), 1) };
}

function priceChart(episode, scale) {
  const turns = inRounds(episode.turns);
  const text = (price) => label(money(price, episode));
  const traces = ROLES.map((who, index) => {
    const named = turns.filter((turn) => turn.who === who && turn.price);
    return {
      x: named.map((turn) => turn.round),
      y: named.map((turn) => turn.price),
      text: named.map((turn) => text(turn.price)),
      name: ["offers", "asks"][index],
      mode: "lines+markers",
      line: lineOf(index),
      marker: { symbol: named.map((turn) => (isDeal(turn) ? "star" : ["circle", "square"][index])), size: named.map((turn) => (isDeal(turn) ? 15 : 7)) },
      hoverinfo: "text+name",
    };
  });
  const last = turns.at(-1);
  const fatal = last?.refused_price && endedIt(episode, episode.turns.at(-1)) ? [last] : [];
  const crosses = (refused, name, color, size) => refused.length > 0 && {
    x: refused.map((turn) => turn.round),
    y: refused.map((turn) => Math.min(turn.refused_price, scale.ceiling)),
    text: refused.map((turn) => text(turn.refused_price)),
    hovertext: refused.map((turn) => label(turn.broke)),
    name,
    mode: refused === fatal ? "markers+text" : "markers",
    textposition: last.round > (scale.rounds + 1) / 2 ? "middle left" : "middle right",
    textfont: { color },
    marker: { symbol: "x", color, size },
    hoverinfo: "text",
  };
  const refusals = [
    crosses(turns.filter((turn) => turn.refused_price && !fatal.includes(turn)), "discarded", css("--muted"), 7),
    crosses(fatal, "broke a rule", css("--red"), 12),
  ];
  const { budget, cost } = episode.prices;
  const band = { type: "rect", xref: "paper", x0: 0, x1: 1, y0: cost, y1: budget, layer: "below", line: { width: 1, color: css("--muted") } };
  const note = (name, y, above) => ({
    text: `${name} ${text(y)}`, xref: "paper", x: 1, y, xanchor: "right", yanchor: above ? "bottom" : "top",
    showarrow: false, font: { size: 11, color: css("--muted") },
  });
  return chart(210, [...traces, ...refusals.filter(Boolean)], {
    showlegend: true,
    shapes: [{ ...band, fillcolor: budget >= cost ? css("--shade") : "rgba(0,0,0,0)" }],
    annotations: [note("budget", budget, budget >= cost), note("cost", cost, budget < cost)],
    xaxis: { title: { text: "turn", standoff: 4 }, ...wholeTicks([1, scale.rounds]), showgrid: false, zeroline: false, range: [0.7, scale.rounds + 0.8] },
    yaxis: { ...ticksFor(scale.prices), tickprefix: label(episode.currency), range: scale.range, showgrid: false, zeroline: false },
  });
}

function frontierChart({ frontier, turns }) {
  const trace = (name, points, style) => ({
    x: points.map(([buyer]) => buyer),
    y: points.map(([, seller]) => seller),
    name,
    mode: "markers",
    hovertemplate: "buyer %{x}, seller %{y}",
    ...style,
  });
  const mark = (symbol, size, color) => ({ marker: { symbol, size, color: css(color) } });
  const proposals = ROLES.map((who, index) => trace(
    `${who}'s proposals`,
    turns.filter((turn) => turn.who === who && turn.points && !turn.invalid && !isDeal(turn)).map((turn) => turn.points),
    { mode: "lines+markers", line: { ...lineOf(index), width: 1.5 }, marker: { symbol: ["circle", "square"][index], size: 7 } },
  ));
  const traces = [
    trace("Pareto frontier", frontier.points, { mode: "lines+markers", line: { color: css("--muted"), width: 1 }, marker: { size: 4 } }),
    ...proposals,
    trace("no deal", [frontier.no_deal], mark("cross", 9, "--muted")),
    trace("Nash solution", frontier.nash ? [frontier.nash] : [], mark("diamond-open", 15, "--text")),
    trace("deal", frontier.deal ? [frontier.deal] : [], mark("star", 15, "--green")),
  ];
  const axis = (who, key) => ({ title: { text: `the ${who}'s points`, standoff: 4 }, zeroline: false, ...ticksFor(traces.flatMap((each) => each[key])) });
  // Plotly's legend would take half of a narrow card.
  const signs = { circle: "●", square: "■", cross: "✚", "diamond-open": "◇", star: "★" };
  const key = traces.filter((each) => each.x.length).map(({ name, marker, line }) => {
    const sign = el("span", signs[marker.symbol] ?? "—");
    sign.style.color = marker.color ?? line.color;
    return el("span", sign, ` ${name}`);
  });
  const layout = { showlegend: false, hovermode: "closest", xaxis: axis("buyer", "x"), yaxis: axis("seller", "y") };
  return [chart(280, traces, layout), el("p.key", key)];
}
