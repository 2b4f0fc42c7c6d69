// The web game. The server holds the game, and this shows its state.

let position = null; // of the game on the screen. The server refuses a move that was meant for another

function show(state) {
  const { ending } = state;
  ({ position } = state);
  document.title = `Bargain as the ${state.role}`;
  fill($("#scenario"), el("h3", state.title), el("p.muted.text", state.description));
  fill($("#brief"), state.brief).classList.toggle("pinned", !ending);
  update($("#turns"), state.turns.map((turn) =>
    turn.who === state.role ? turnView({ ...turn, action: `read as ${turn.action}` }, { label: "you" }) : turnView(turn)));
  $("#text").placeholder = `Your ${state.turn}`;
  fill($("#help"), state.help);
  $("#say").hidden = $("#help").hidden = Boolean(ending);
  $("#ending").hidden = $("#again").hidden = !ending;
  if (ending) {
    const shares = Object.entries(ending.gains ?? {}).map(([role, gain]) => {
      const share = el(`div.${role}`);
      share.style.flexGrow = gain * 100;
      return share;
    });
    const [headline, ...rest] = ending.lines;
    // The page may have come from an earlier server, of a game that needs no chart library.
    const picture = state.chart && window.Plotly ? frontierChart(state.chart) : ending.gains && el("div.split", shares);
    fill($("#ending"), el("p.verdict", headline), rest.map((line) => el("p", line)), picture);
  }
  drawCharts();
}

let shownFor = null; // the text whose reading is on the screen

function askConsent(action) {
  shownFor = action ? $("#text").value : null;
  fill($("#understood"), action && `That reads as ${action}. Confirm it, or change your message.`).hidden = !action;
  fill($("#say button"), action ? "Confirm" : "Send");
}

async function send(route, body = {}) {
  const controls = document.querySelectorAll("input, button");
  controls.forEach((each) => { each.disabled = true; });
  let slip, understood;
  try {
    const state = await (await fetch(route, { method: "POST", body: JSON.stringify({ ...body, position }) })).json();
    slip = state.slip ?? state.error;
    understood = state.understood;
    if (!state.error) show(state);
  } catch {
    slip = "The server does not answer. Start negotiation-trl play again if it has stopped, and then try once more or reload this page.";
  }
  fill($("#slip"), slip).hidden = !slip;
  controls.forEach((each) => { each.disabled = false; });
  askConsent(understood);
  if (!slip && !understood) $("#text").value = "";
  $($("#say").hidden ? "#again" : "#text").focus();
}

$("#say").onsubmit = (event) => {
  event.preventDefault();
  const text = $("#text").value;
  send("say", { text, ask: text !== shownFor });
};
$("#text").oninput = () => askConsent(null);
$("#again").onclick = () => send("new");
// The second half of a double click, or a key that is held down, would confirm what has not been read.
addEventListener("click", (event) => { if (event.detail > 1 && event.target.closest("button")) event.preventDefault(); });
addEventListener("keydown", (event) => { if (event.repeat && event.key === "Enter") event.preventDefault(); });
send("state");
