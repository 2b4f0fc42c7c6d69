// The teacher gap of each token, in the few episodes for which it was logged.

function listGaps(entries, severalRuns) {
  const withGaps = entries.filter((entry) => entry.episode.credit);
  $("#credit").hidden = $("a[href='#credit']").hidden = !withGaps.length;
  const title = ({ run, step, episode }) =>
    `${severalRuns ? `${run}, ` : ""}step ${step}: ${words(episode.outcome)}, reward ${figure(episode.reward, 2)}`;
  setOptions($("#credit-choice"), withGaps.map((entry) => [entry.id, title(entry)]));
  showGaps();
}

let gapsShown = null;

function showGaps() {
  const select = $("#credit-choice");
  if ([...select.options].some((each) => each.value === chosen("gaps"))) select.value = chosen("gaps");
  else if (!gapsShown) select.selectedIndex = 0;
  const episode = entries.find((entry) => entry.id === select.value)?.episode;
  if (!episode || JSON.stringify(episode) === gapsShown) return;
  gapsShown = JSON.stringify(episode);
  const { tokens, credits, advantages, feedback } = episode.credit;
  let own = -1;
  fill($("#tokens"), el("h3", episode.title.slice(0, 200)), episode.turns.filter((turn) => turn.own || !turn.invalid).map((turn) => {
    if (!turn.own || !tokens[++own]) return turnView({ ...turn, thought: null });
    if (!credits[own]) {
      const note = `${turn.who}: there was no feedback on this turn, so the teacher did not read it`;
      return el(`div.turn.${turn.who}`, el("div.who", note), el("div.tokens.text.muted", tokens[own].join("")));
    }
    const spans = tokens[own].map((text, at) => tokenView(text, credits[own][at], advantages[own]));
    return el(`div.turn.${turn.who}`, el("div.who", turn.who), el("div.tokens.text", spans));
  }));
  fill($("#feedback"), el("h3", "The feedback that the teacher read"), el("p.text", feedback));
}

function tokenView(text, gap, advantage) {
  const kind = gap == null ? ".muted" : (gap < 0 ? ".less" : ".more") + (Math.abs(gap) < 0.1 ? ".faint" : "");
  const span = el(`span.token${kind}`, text.replace(/\n/g, "↵\n") || "·");
  span.style.setProperty("--strength", 0.7 * Math.tanh(Math.abs(gap)));
  span.tabIndex = -1; // so that a tap shows the numbers too
  span.onmouseenter = span.onfocus = () => {
    const { left, bottom } = span.getBoundingClientRect();
    const tip = fill($("#tip"), gap == null ? "not trained" : `teacher gap ${figure(gap)}; the turn's advantage ${figure(advantage)}`);
    tip.hidden = false;
    tip.style.left = `${Math.max(4, Math.min(left, innerWidth - 270))}px`;
    tip.style.top = `${bottom + 6}px`;
  };
  span.onmouseleave = span.onblur = () => { $("#tip").hidden = true; };
  return span;
}

$("#credit-choice").oninput = ({ target }) => {
  choose({ gaps: target.value });
  showGaps();
};
