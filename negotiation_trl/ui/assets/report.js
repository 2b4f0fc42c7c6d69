// Puts the report together. Showing it again changes only what differs, and keeps the reader's place.

let report = JSON.parse($("#data").textContent);

function show() {
  const { runs, comparison } = report;
  keepingPlace(document.scrollingElement, document.querySelectorAll("h2, .card, .controls, .scroll, #group-title, .turn"), () => {
    update($("#comparison"), comparison && comparisonCards(comparison)).hidden = $("#each-folder").hidden = !comparison;
    const range = rangeOf(runs.flatMap((run) => run.results.flatMap((result) => result.bars)));
    update($("#verdicts"), runs.map((run) => verdictCard(run, range)));
    update($("#curves .grid"), curveCards(runs.filter((run) => run.curves), comparison?.arms ?? []));
    $("#curves").hidden = $("a[href='#curves']").hidden = !$("#curves .card");
    showEpisodes(runs);
  });
}

// The address holds the filters, so a link within the page only scrolls.
$("nav").onclick = (event) => {
  event.preventDefault();
  if (event.target.hash) $(event.target.hash).scrollIntoView();
};
matchMedia("(prefers-color-scheme: dark)").onchange = show;
show();
if (report.version) {
  showNews(report.runs);
  setTimeout(follow, POLL_MILLISECONDS, report.version);
}
