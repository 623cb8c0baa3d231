"""Large inputs from small samples. No two rows are equal, since a job computes equal rows only once."""

import csv
import itertools


def write_column(path, name, cells):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([cell] for cell in [name, *cells])
    return path


def column_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [value for (value,) in csv.reader(file)][1:]


def sentences(data, count, folder):
    """A table of the STS sentences, over and over, each time with another number at the end."""
    with (data / "stsb/sentences.csv").open(newline="", encoding="utf-8") as file:
        texts = list(dict.fromkeys(row["text"] for row in csv.DictReader(file)))
    numbered = (f"{text} {turn}" if turn else text for turn in itertools.count() for text in texts)
    return write_column(folder / "sentences.csv", "text", itertools.islice(numbered, count))


def photos(data, count, folder):
    """A table of copies of the JPEG files, each with its number after the picture's end, which no decoder reads."""
    found = [file for file in sorted((data / "imagenet").rglob("*")) if file.suffix.lower() in (".jpg", ".jpeg")]
    (home := folder / "photos").mkdir()
    for number, content in zip(range(count), itertools.cycle([file.read_bytes() for file in found])):
        (home / f"{number:06}.jpg").write_bytes(content + str(number).encode())
    return write_column(folder / "photos.csv", "image", sorted(home.absolute().iterdir()))
