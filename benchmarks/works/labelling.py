"""A small language model sorts tickets into three teams, under one long instruction."""

import json
import random
from pathlib import Path
from typing import Any

from works import Answering, Work

REPO, TICKETS, CHOICES = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, ("billing", "bug", "other")
#: 300 tokens of SmolLM2.
INSTRUCTION = """You sort the tickets that customers send to the help desk of a company that sells software for \
planning projects. Each ticket goes to exactly one of three teams, and you answer with the name of that team alone.

The team billing handles everything about money: invoices, receipts, refunds, discounts, prices, taxes, credit cards, \
bank transfers, charges that the customer does not recognise, and changes from one paid plan to another.

The team bug handles everything that is broken: crashes, error messages, pages that do not load, buttons that do \
nothing, data that is lost or shown wrongly, and features that worked before an update and no longer do.

The team other handles the rest: questions about the company, praise, job applications, requests for new features, \
offers of partnership, and advice on how to use the product well.

If a ticket mentions both money and a fault, choose the team that can fix what the customer asks for. Do not explain \
your answer, do not greet the customer, and do not repeat the ticket. Here are three examples.

Ticket: Refund: I cancelled last month and you still took the money.
Team: billing

Ticket: Blank page: The calendar shows nothing at all since this morning.
Team: bug

Ticket: Visit: Could our class come and see your office some day?
Team: other

Now name the team for the next ticket, in one word.

"""
TEMPLATE = INSTRUCTION + "Ticket: {subject}: {body}\nTeam:"
PATTERNS = {
    "billing": [
        ("Charged twice", "My card was charged twice for the {month} invoice, {number} dollars each time."),
        ("Wrong invoice", "The invoice for {month} lists {number} seats, which is more than we have."),
        ("Receipt", "Our accountant needs a receipt for the payment that we made in {month}."),
    ],
    "bug": [
        ("Crash", "The app crashes whenever I open the {page} page, and has done since {month}."),
        ("Error {number}", "Saving anything on the {page} page shows error {number}, and my changes are lost."),
        ("Button does nothing", "The export button on the {page} page stopped working after the update."),
    ],
    "other": [
        ("Thank you", "I just wanted to say that the new {page} page looks lovely."),
        ("Jobs", "Will you be hiring designers in {month}? I have worked on {number} projects."),
        ("Conference", "Would someone from your company like to speak at our conference in {month}?"),
    ],
}
ENDINGS = ("", " Please let me know soon.", " Thanks in advance.", " I wrote last week too, and have had no answer.")


def works(data: Path, scratch: Path) -> list[Work]:
    path = scratch / "tickets.jsonl"
    path.write_text("".join(json.dumps(ticket) + "\n" for ticket in tickets()), encoding="utf-8")
    overrides = (f"task.template={TEMPLATE}", f"task.choices=[{','.join(CHOICES)}]")
    name = "Labelling 200 tickets, SmolLM2-135M"
    return [Work(name, REPO, path, generate, "transformers' `generate`", (4, 16), prediction, overrides=overrides)]


def tickets() -> list[dict[str, str]]:
    draw, made = random.Random(0), []
    for _ in range(TICKETS):
        subject, body = draw.choice(PATTERNS[team := draw.choice(CHOICES)])
        month, page = draw.choice(["March", "June", "October"]), draw.choice(["settings", "reports", "timeline"])
        facts = {"month": month, "page": page, "number": draw.randint(12, 599)}
        made.append(
            {"subject": subject.format(**facts), "body": body.format(**facts) + draw.choice(ENDINGS), "team": team}
        )
    return made


def prediction(row: dict[str, Any]) -> Any:
    return row["prediction"]


def generate(repo: str) -> Answering:
    """Greedy search held to the choices. It stops with the first token, which tells them apart."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repo, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    by_token = {tokenizer.encode(choice)[0]: choice for choice in CHOICES}

    def answer(rows: list[dict[str, Any]], batch_size: int) -> list[Any]:
        found = []
        for start in range(0, len(rows), batch_size):
            chats = [[{"role": "user", "content": TEMPLATE.format(**row)}] for row in rows[start : start + batch_size]]
            given = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
            made = model.generate(
                **given, max_new_tokens=1, do_sample=False, prefix_allowed_tokens_fn=lambda *_: list(by_token)
            )
            found += [by_token[token] for token in made[:, -1].tolist()]
        return found

    return answer
