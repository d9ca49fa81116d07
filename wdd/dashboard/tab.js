// TensorBoard calls this in the tab's frame. The server draws the charts, and this keeps them up to date.
export function render() {
  document.body.innerHTML = '<input type="search" placeholder="Show runs whose names hold these words"><main></main>';
  const search = document.querySelector("input");
  let shown;

  async function update() {
    const words = search.value;
    const page = await (await fetch(`charts?${new URLSearchParams({ words })}`)).text();
    if (words === search.value && page !== shown) document.querySelector("main").innerHTML = shown = page;
  }

  async function keepUpdating() {
    await update().catch(console.error);
    setTimeout(keepUpdating, 5000);
  }

  search.addEventListener("input", update);
  keepUpdating();
}
