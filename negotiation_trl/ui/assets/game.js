// The web game. The server holds the game, and this shows its state. Only a button makes a move.

const NO_ANSWER = "The server does not answer. Start negotiation-trl play again if it has stopped, and then try once more or reload this page.";
let state = null;
let drawnFor = null; // the game and the form that the controls are of. They keep their values while those stay
let previewed = null; // the action whose outlook is on the screen

function show(fresh) {
  state = fresh;
  const { ending } = state;
  document.title = `Bargain as the ${state.role}`;
  fill($("#opponent"), `with ${state.opponent}`);
  fill($("#scenario"), el("h3", state.title), el("p.muted.text", state.description));
  fill($("#brief"), state.brief).classList.toggle("pinned", !ending && !state.brief.includes("\n"));
  update($("#turns"), state.turns.map((turn) => turnView(turn, turn.who === state.role ? { label: "you" } : {})));
  $("#move").hidden = Boolean(ending);
  $("#ending").hidden = $("#again").hidden = !ending;
  if (ending) showEnding(state);
  else showControls();
  drawCharts();
}

function showEnding({ ending, chart }) {
  const shares = Object.entries(ending.gains ?? {}).map(([role, gain]) => {
    const share = el(`div.${role}`);
    share.style.flexGrow = gain * 100;
    return share;
  });
  const [headline, ...rest] = ending.lines;
  // The page may have come from an earlier server, of a game that needs no chart library.
  const picture = chart && window.Plotly ? frontierChart(chart) : ending.gains && el("div.split", shares);
  fill($("#ending"), el("p.verdict", headline), rest.map((line) => el("p", line)), picture);
}

// A form is a list of texts and blanks.
const chosenForm = () => state.forms[$("#kind").value];
const formName = (form) => form.map((piece) => piece.label ? "…" : piece).join("").replace(/^\[\w+\] /, "");

function showControls() {
  fill($("#turn"), `Your ${state.turn}`);
  fill($("#last-turn"), state.last_turn).hidden = !state.last_turn;
  fill($("#on-the-table"), state.on_the_table);
  $("#accepting").hidden = $("#decline").hidden = !state.on_the_table;
  $("#decline").hidden &&= state.forms.length > 0;
  $("#accept").disabled = !state.accept;
  $("#offering").hidden = !state.forms.length;
  $("#kinds").hidden = state.forms.length < 2;
  setOptions($("#kind"), state.forms.map((form, at) => [`${at}`, formName(form)]));
  const blanks = chosenForm()?.filter((piece) => piece.label) ?? [];
  const key = JSON.stringify([state.game, blanks]);
  if (key !== drawnFor) fill($("#terms"), blanks.map(control));
  drawnFor = key;
  preview();
}

function control({ label, range, choices, decimal }) {
  const field = el(choices ? "select" : "input", choices?.map((value) => Object.assign(el("option", value), { value })));
  Object.assign(field, { ariaLabel: label, autocomplete: "off" });
  if (choices) field.selectedIndex = Math.floor((choices.length - 1) / 2);
  if (decimal) field.inputMode = "decimal";
  if (range) {
    const [min, max, step] = range;
    Object.assign(field, { type: "number", min, max, step, value: min + step * Math.round((max - min) / step / 2) });
  }
  const stepper = (sign, name, by) => (range || choices) && Object.assign(el("button.step", sign), {
    ariaLabel: `${name} ${label}`,
    onclick() {
      if (range) field.stepUp(by);
      else field.selectedIndex = Math.min(Math.max(field.selectedIndex + by, 0), choices.length - 1);
      preview();
    },
  });
  const kind = range || choices || decimal ? "div.control" : "div.control.free";
  return el(kind, el("span", label), el("div.stepper", stepper("−", "Less:", -1), field, stepper("+", "More:", 1)));
}

const fields = () => [...document.querySelectorAll("#terms :is(input, select)")];

// Null while a field is empty.
function composed() {
  const values = fields().map((field) => field.value.trim());
  return values.includes("") ? null : chosenForm()?.map((piece) => (piece.label ? values.shift() : piece)).join("");
}

async function ask(route, body) {
  try {
    const answer = await (await fetch(route, { method: "POST", body: JSON.stringify({ ...body, position: state?.position }) })).json();
    return { slip: answer.error, ...answer };
  } catch {
    return { slip: NO_ANSWER, lost: true };
  }
}

// An offer can be sent only once the page has shown what it means.
async function preview() {
  const [action, { position }] = [composed(), state];
  previewed = null;
  $("#offer").disabled = true;
  if (!action) return fill($("#outlook"), "Fill in your offer, to see what it is worth.");
  const answer = await ask("preview", { action });
  if (position !== state.position || action !== composed()) return;
  if (answer.state) return take(answer);
  fill($("#outlook"), answer.slip ?? answer.outlook).classList.toggle("refused", Boolean(answer.slip));
  previewed = answer.slip ? null : action;
  $("#offer").disabled = !previewed;
  if (answer.lost) setTimeout(preview, 2000);
}

function take({ state: fresh, slip }) {
  fill($("#slip"), slip).hidden = !slip;
  if (fresh) show(fresh);
}

async function send(route, body = {}) {
  $("#move").disabled = $("#again").disabled = true;
  const answer = await ask(route, body);
  $("#move").disabled = $("#again").disabled = false;
  if (!answer.slip) $("#talk").value = "";
  take(answer);
  // Never on a button, so that a second Enter does nothing.
  if (state) (state.ending ? $("#ending") : fields()[0] ?? $("#talk")).focus({ preventScroll: true });
  if (state?.turns.length) $(state.ending ? "#ending" : "#move").scrollIntoView({ block: "nearest" });
}

const move = (action) => action && send("move", { action, talk: $("#talk").value });
$("#offer").onclick = () => move(previewed);
$("#accept").onclick = () => move(state.accept);
$("#decline").onclick = () => move("[REJECT]");
$("#leave").onclick = () => move("[QUIT]");
$("#again").onclick = () => send("new");
$("#kind").oninput = showControls;
$("#terms").oninput = preview;
$("#talk").onkeydown = ({ key }) => key === "Enter" ? take({ slip: "Words go with your next move. Make that with a button." }) : true;
// The second half of a double click, or a key that is held down, would make a move that was not looked at.
addEventListener("click", (event) => { if (event.detail > 1 && event.target.closest("button:not(.step)")) event.stopPropagation(); }, true);
addEventListener("keydown", (event) => { if (event.repeat && event.key === "Enter") event.preventDefault(); });
send("state");
