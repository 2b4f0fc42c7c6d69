// The episode browser: its filters, its list, and the group of the episode that is open.

const LISTED = 200; // rows at a time
const FILTERS = ["run", "step", "role", "outcome", "pareto", "opponent", "coach"];
const ALL_FILTERS = [...FILTERS, "title"].map((name) => $(`#filter-${name}`));
let entries = [];
let opened = null; // stays open through updates, even once its group has left the sample
let listed = LISTED;

function setOptions(select, options) {
  const before = select.value;
  update(select, options.map(([value, text]) => keyed(value, Object.assign(el("option", text), { value }))));
  if (options.some(([value]) => value === before)) select.value = before;
}

function entriesOf(run, group) {
  const dataset = group.dataset ? `, ${group.dataset.replace(/^eval_?/, "held out ").trim()}` : "";
  return group.episodes.map((episode, index) => ({
    id: `${run.name}/${group.id}/${index}`,
    run: run.name,
    step: group.step == null ? "–" : `${group.step}${dataset}`,
    role: episode.role,
    outcome: episode.outcome,
    pareto: { true: "yes", false: "no" }[episode.pareto_optimal],
    opponent: episode.opponent ?? run.opponent ?? "the run's own",
    coach: episode.coach,
    group,
    episode,
  }));
}

function showEpisodes(runs) {
  entries = runs.flatMap((run) => run.groups.flatMap((group) => entriesOf(run, group)));
  for (const name of FILTERS) {
    const select = $(`#filter-${name}`);
    const values = [...new Set([...entries.map((entry) => entry[name]), select.value])].filter(Boolean);
    setOptions(select, [["", "all"], ...values.map((value) => [value, name === "outcome" ? words(value) : value])]);
    select.parentElement.hidden = values.length < 2 && !select.value;
  }
  const total = runs.reduce((sum, run) => sum + run.episodes, 0);
  const sample = `A sample of ${count(entries.length)} of the ${count(total)} episodes, in whole groups: the newest, one for each ` +
    "outcome, those with teacher gaps, and the rest at random. The results and the curves count all, and negotiation-trl replay prints all.";
  update($("#sampled"), !total ? "No episode has been logged yet." : entries.length === total ? `All ${count(total)} episodes are here.` : sample);
  $("#browser").classList.toggle("no-steps", entries.every((entry) => entry.group.step == null));
  $("#browser").hidden = !total && !opened;
  opened = entries.find((entry) => entry.id === opened?.id) ?? opened;
  showList();
  listGaps(entries, runs.length > 1);
}

function passes(entry) {
  const { title, codename } = entry.episode;
  return FILTERS.every((name) => ["", entry[name]].includes($(`#filter-${name}`).value)) &&
    `${title} ${codename ?? ""}`.toLowerCase().includes($("#filter-title").value.trim().toLowerCase());
}

function showList() {
  const matching = entries.filter(passes);
  if (!opened || !passes(opened)) [opened] = matching;
  const scroller = $("#list").closest(".scroll");
  if (scroller.scrollTop) { // new rows must not push those in view off the end
    const inView = [...$("#list").rows].findLast((row) => row.offsetTop < scroller.scrollTop + scroller.clientHeight);
    listed = Math.max(listed, matching.findIndex((entry) => entry.id === inView?.dataset.key) + 1);
  }
  const more = () => {
    listed += LISTED;
    showList();
  };
  const found = matching.length === 1 ? "1 episode matches. " : `${count(matching.length)} episodes match. `;
  update(
    $("#matching"),
    matching.length ? found : "No episode here matches. ",
    matching.length > listed && [`The first ${count(listed)} are listed. `, keyed("more", action("List more", more)), " "],
    ALL_FILTERS.some((filter) => filter.value) && keyed("clear", action("Clear the filters", clearFilters)),
  );
  scroller.hidden = !matching.length;
  keepingPlace(scroller, $("#list").rows, () => update($("#list"), matching.slice(0, listed).map(rowOf)));
  showGroup();
}

// Scenarios of several issues often share one title.
const nameOf = ({ title, codename, issues }, most) => title.slice(0, most) + (issues && codename !== title ? ` (${codename.slice(0, most)})` : "");

function rowOf(entry) {
  const { outcome, reward, pareto_optimal: isOptimal } = entry.episode;
  const ending = [words(`${outcome}`), isOptimal && ", Pareto-optimal"];
  const cells = [entry.step, el("button.link", nameOf(entry.episode, 100) || "(no title)"), ending].map((each) => el("td", each));
  const row = el(entry.id === opened?.id ? "tr.chosen" : "tr", cells, el("td.number", figure(reward, 2)));
  row.onclick = () => {
    opened = entry;
    showList();
  };
  return keyed(entry.id, row);
}

function filter() {
  listed = LISTED;
  $("#list").closest(".scroll").scrollTop = 0;
  showList();
}

function clearFilters() {
  for (const each of ALL_FILTERS) each.value = "";
  filter();
}

function showGroup() {
  const episodes = opened ? [opened.episode, ...opened.group.episodes.filter((each) => each !== opened.episode)] : [];
  update(
    $("#group-title"),
    opened && `${nameOf(opened.episode, 200)} · ${opened.run}`,
    opened?.group.step != null && `, step ${opened.step}`,
    episodes.length > 1 && `, a group of ${episodes.length}`,
    opened && !entries.includes(opened) && el("span.muted", " · no longer in the list"),
  );
  const issues = Object.entries(opened?.episode.issues ?? {});
  update($("#issues"), issues.map(([role, values]) => el("p.muted", `To the ${role}: ${values.join("; ")}.`)));
  const drawn = opened ? dealCharts(episodes) : [];
  update($("#group"), episodes.map((episode, at) => {
    const id = opened.id.replace(/\d+$/, opened.group.episodes.indexOf(episode));
    const seeGaps = () => {
      $("#credit-choice").value = id;
      showGaps();
      $("#credit").scrollIntoView();
    };
    return keyed(id, el(
      at ? "article.card" : "article.card.chosen",
      el("h3", words(`${episode.outcome}`), dealOf(episode), `, reward ${figure(episode.reward, 2)}`),
      episodes.some((each) => each.opponent !== episode.opponent) && el("p.muted", `against ${episode.opponent}`),
      drawn[at],
      episode.opening && el("details", el("summary", "The opening"), episode.opening.map((each) => el("p.text", `${each.role}: ${each.content}`))),
      episode.turns.map((turn) => turnView(turn, { ended: endedIt(episode, turn) })),
      episode.credit && entries.includes(opened) && action("See the teacher gaps", seeGaps),
    ));
  }));
  drawCharts();
}

$("#episodes .controls").oninput = filter;
