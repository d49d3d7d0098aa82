"""Reading what an open page shows."""

TIMELINE = "document.querySelector('.run').timeline"
NEXT_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def view(page):
    return page.evaluate(f"[{TIMELINE}.from, {TIMELINE}.to]")


def box_of(page, lane, bar):
    """The left and right ends of a bar, and the height of its middle, in the window."""
    return page.evaluate(
        f"""([lane, bar]) => {{
            const {{ from, to, model }} = {TIMELINE}, it = model.lanes[lane].bars.at(bar);
            const box = document.querySelector(".plot").getBoundingClientRect();
            const x = (place) => box.left + ((place - from) / (to - from)) * box.width;
            return [x(it.from), x(it.to), box.top + middleOf(it)];
        }}""",
        [lane, bar],
    )


def colour_at(page, x, y):
    return page.evaluate(
        """([x, y]) => {
            const canvas = document.querySelector(".plot"), box = canvas.getBoundingClientRect();
            return [...canvas.getContext("2d").getImageData(x - box.left, y - box.top, 1, 1).data];
        }""",
        [x, y],
    )


def labels(page):
    return page.locator(".label b").all_inner_texts()


def details(page):
    return page.inner_text(".details")


def painted(page, canvas):
    """The texts that a canvas shows whole, each with its left end."""
    return page.evaluate(
        f"""(name) => {{
            const canvas = document.querySelector(name), texts = [];
            const context = canvas.getContext("2d");
            context.fillText = (text, x) => {{
                const right = x + context.measureText(text).width;
                if (x >= 0 && right <= canvas.clientWidth) texts.push([text, x]);
            }};
            {TIMELINE}.paint();
            delete context.fillText;
            return texts;
        }}""",
        canvas,
    )


def sticking_out(page, selector):
    """The elements that reach beyond the window's sides, or whose content is cut off."""
    return page.locator(selector).evaluate_all(
        """(all) => all.filter((it) => {
            const { left, right } = it.getBoundingClientRect();
            return left < 0 || right > innerWidth || it.scrollWidth > it.clientWidth + 1;
        }).map((it) => it.textContent)"""
    )
