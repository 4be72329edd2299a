// A plain link would load the whole app again. Streamlit follows the browser's history, so going through that
// changes the view in place. Without this script the links still work, only slower.
if (!window.louvreLinks) {
  window.louvreLinks = true;
  const follow = (address, stay) => {
    history.pushState({}, "", address);
    window.dispatchEvent(new PopStateEvent("popstate"));
    if (!stay) document.querySelector('[data-testid="stMain"]').scrollTo(0, 0);
  };
  document.addEventListener("click", (event) => {
    const link = event.target.closest(".louvre a[href]");
    for (const menu of document.querySelectorAll("details.switch[open]")) {
      if (link || !menu.contains(event.target)) menu.open = false;
    }
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    follow(link.href, link.closest(".stay"));
  });
  // The points of a trace whose meta is "links" lead to the address in their customdata.
  const followPoint = ({ points: [point] }) => {
    if (point.data.meta === "links") follow([point.customdata].flat()[0]);
  };
  document.addEventListener("pointerover", (event) => {
    const plot = event.target.closest?.(".js-plotly-plot");
    plot?.removeListener?.("plotly_click", followPoint);
    plot?.on?.("plotly_click", followPoint);
  });
}
