"""Makes small data sets under data/, so that the manual's examples run as they are written.

python examples/make_data.py shapes scenes yolo captions corpus chats sounds clips recordings
"""

import argparse
import io
import json
import struct
import tarfile
import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CORNERS = {"hexagon": 6, "square": 4, "triangle": 3}
WIDTH, HEIGHT = 320, 240
rng = np.random.default_rng(0)


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def background(size=(WIDTH, HEIGHT)):
    tints = rng.integers(170, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(tints).resize(size, Image.Resampling.BICUBIC)


def draw(image, name, centre, radius):
    """Gives the shape's corners."""
    turns = 2 * np.pi * (np.arange(CORNERS[name]) / CORNERS[name] + rng.random())
    corners = centre + radius * np.column_stack([np.cos(turns), np.sin(turns)])
    ImageDraw.Draw(image).polygon(corners.ravel().tolist(), tuple(rng.integers(0, 170, 3)))
    return corners


def shapes(root):
    """A folder of images for each class."""
    for name in CORNERS:
        for number in range(100):
            draw(image := background(), name, rng.normal((WIDTH / 2, HEIGHT / 2), 9), 90)
            image.save(made(root / name / f"{number}.jpg"))


def scenes(root):
    """Images of a few shapes each, with COCO's annotations."""
    images, objects = [], []
    for number in range(40):
        image = background()
        for cell in rng.permutation(6)[: rng.integers(2, 5)]:
            kind, centre = int(rng.integers(3)), (55 + 105 * (cell % 3), 60 + 120 * (cell // 3))
            corners = draw(image, list(CORNERS)[kind], centre, rng.uniform(30, 52))
            box = [*corners.min(axis=0), *np.ptp(corners, axis=0)]
            shape = {"bbox": box, "segmentation": [corners.ravel().tolist()], "category_id": kind}
            objects.append({"id": len(objects), "image_id": number, **shape})
        image.save(made(root / "images" / f"{number}.jpg"))
        images.append({"id": number, "file_name": f"{number}.jpg"})
    categories = [{"id": number, "name": name} for number, name in enumerate(CORNERS)]
    document = {"images": images, "annotations": objects, "categories": categories}
    (root / "instances.json").write_text(json.dumps(document))


def captions(root):
    """Images of many shapes with captions and scores, in tars as img2dataset writes them."""
    for shard in range(2):
        with tarfile.open(made(root / f"{shard:05}.tar"), "w") as tar:
            for number in range(60):
                name, size = rng.choice([*CORNERS]), rng.integers(240, 480, 2).tolist()
                draw(image := background(size), name, np.divide(size, 2), 110)
                image.save(jpeg := io.BytesIO(), "JPEG")
                key, caption = f"{shard:05}{number:04}", f"A {name} on a pale ground."
                score = rng.uniform(4, 8) if number % 10 else None
                row = {"aesthetic": score, "caption": caption, "key": key, "error_message": None}
                members = {"json": json.dumps(row, indent=4).encode(), "txt": caption.encode()}
                for extension, data in ({"jpg": jpeg.getvalue()} | members).items():
                    member = tarfile.TarInfo(f"{key}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def yolo(root):
    """The same kind of images, with YOLO's labels."""
    for split, count in {"train": 40, "val": 8}.items():
        for number in range(count):
            image, lines = background(), []
            for cell in rng.permutation(6)[: rng.integers(2, 5)]:
                kind, centre = int(rng.integers(3)), (55 + 105 * (cell % 3), 60 + 120 * (cell // 3))
                shares = draw(image, list(CORNERS)[kind], centre, rng.uniform(30, 52)) / image.size
                box = *(shares.min(axis=0) + shares.max(axis=0)) / 2, *np.ptp(shares, axis=0)
                lines.append(f"{kind} {' '.join(f'{each:.6f}' for each in box)}\n")
            image.save(made(root / "images" / split / f"{number}.jpg"))
            made(root / "labels" / split / f"{number}.txt").write_text("".join(lines))
    (root / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {[*CORNERS]}\n")


def corpus(root):
    """JSON Lines, two folders of Parquet, and a tokenizer whose token 0 ends a document."""
    import pyarrow.parquet  # Only this set needs it.

    facts = [f"A {name} has {count} corners." for name, count in CORNERS.items()]
    texts = [" ".join(rng.choice(facts, rng.integers(1, 40))) for _ in range(600)]
    made(root / "0.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    for number, name in enumerate(["web/0", "web/1", "books/0"]):
        table = pyarrow.table({"text": texts[200 * number :][:200]})
        pyarrow.parquet.write_table(table, made(root / f"{name}.parquet"))
    words = ["<|end|>", "<|other|>", ".", *sorted({*" ".join(facts).replace(".", "").split()})]
    vocabulary = {word: number for number, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<|other|>"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (root / "tokenizer.json").write_text(json.dumps(tokenizer))


def chats(root):
    """Conversations, pairs of answers, some with images, queries, and a model's folder for them."""

    def turn(role, content):
        return {"role": role, "content": content}

    def write(name, rows):
        made(root / name).write_text("".join(json.dumps(each) + "\n" for each in rows))

    def exchange(name, count=None):
        answer = f"A {name} has {count or CORNERS[name]} corners."
        return [turn("user", f"How many corners has a {name}?"), turn("assistant", answer)]

    names = [*CORNERS] * 8
    chosen = (rng.choice(names, rng.integers(1, 4)) for _ in range(200))
    write("train.jsonl", ({"messages": [t for n in each for t in exchange(n)]} for each in chosen))
    pairs = ((exchange(name), exchange(name, 5)) for name in names)
    write("pairs.jsonl", ({"prompt": a[:1], "chosen": a[1:], "rejected": b[1:]} for a, b in pairs))
    facts = {name: exchange(name)[1]["content"] for name in CORNERS}
    wrong = [f"It has {count} sides." for count in range(7, 12)]
    write("search.jsonl", ({"query": n, "positive": facts[n], "negatives": wrong} for n in names))
    rows = []
    for number, name in enumerate(names):
        draw(image := background(), name, (WIDTH / 2, HEIGHT / 2), 90)
        image.save(made(root / (path := f"images/{number}.jpg")))
        question = turn("user", [{"type": "image"}, {"type": "text", "text": "What is this?"}])
        rows.append({"messages": [question, turn("assistant", f"A {name}.")], "images": [path]})
    write("pictures.jsonl", rows)

    # A tokenizer of single bytes, each written as GPT-2 writes it.
    special = ["<|im_start|>", "<|im_end|>", "<image>"]
    words = [*special, *map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": word, "special": True, **flags} for n, word in enumerate(special)
        ],
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": {word: n for n, word in enumerate(words)}, "merges": []},
    }
    write("model/tokenizer.json", [tokenizer])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    write("model/tokenizer_config.json", [config | {"pad_token": "<|im_end|>"}])
    (root / "model/chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def sounds(root):
    """Whistles of 1 to 6 s, at two rates."""
    for name, slope in {"falling": -1, "rising": 1}.items():
        for number in range(40):
            rate = (16000, 22050)[number % 2]
            hertz = 2000 + slope * np.linspace(-900, 900, int(rate * rng.uniform(1, 6)))
            with wave.open(str(made(root / name / f"{number}.wav")), "wb") as file:
                file.setparams((1, 2, rate, 0, "NONE", ""))
                file.writeframes((9999 * np.sin(2 * np.pi * hertz.cumsum() / rate)).astype("<i2"))


def clips(root):
    """A picture that slides to one side."""
    import av

    for name, step in {"left": -4, "right": 4}.items():
        for number in range(8):
            draw(image := background(), "square", (WIDTH / 2, HEIGHT / 2), 50)
            with av.open(made(root / name / f"{number}.mp4"), "w") as file:
                stream = file.add_stream("mpeg4", 25, width=WIDTH, height=HEIGHT)
                for time in range(50):
                    frame = av.VideoFrame.from_ndarray(np.roll(image, step * time, axis=1))
                    file.mux(stream.encode(frame))
                file.mux(stream.encode())


def recordings(root):
    """A film of a minute, with a whistle that follows its picture, and manifests of its parts."""
    import av

    rate, fps = 16000, 25
    shifts = (90 * np.sin(np.arange(60 * fps) / 20)).astype(int)
    whistle = (
        9999 * np.sin(2 * np.pi * (2000 + 9 * shifts.repeat(rate // fps)).cumsum() / rate)
    ).astype("<i2")
    with wave.open(str(made(root / "talk.wav")), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(whistle)
    draw(image := background(), "square", (WIDTH / 2, HEIGHT / 2), 50)
    pixels = np.asarray(image.reduce(2))
    with av.open(root / "film.mkv", "w") as file:
        video = file.add_stream("mpeg4", fps, width=WIDTH // 2, height=HEIGHT // 2)
        audio = file.add_stream("flac", rate, layout="mono")
        for number, samples in enumerate(whistle.reshape(len(shifts), 1, -1)):
            sound = av.AudioFrame.from_ndarray(samples, layout="mono")
            sound.sample_rate, sound.pts = rate, number * samples.size
            frame = av.VideoFrame.from_ndarray(np.roll(pixels, shifts[number] // 2, axis=1))
            file.mux([*video.encode(frame), *audio.encode(sound)])
        file.mux([*video.encode(), *audio.encode()])
    parts = [(2.5 * n, 1 + n % 4) for n in range(22)]
    rows = (
        {"audio_filepath": "talk.wav", "offset": a, "duration": n, "text": "a whistle"}
        for a, n in parts
    )
    (root / "speech.json").write_text("\n".join(map(json.dumps, rows)))
    lines = (
        f"film.mkv,{a},{a + 1 + n},{('left', 'right')[int(shifts[int(a * fps)] > 0)]}"
        for a, n in parts
    )
    (root / "events.csv").write_text("\n".join(["path,start,end,label", *lines]))


def formats(root):
    """Twelve images, their masks and some text, in each of the other formats."""
    import pyarrow.csv
    import pyarrow.parquet

    table, listing, records = ["path,label,sides,caption"], [], b""
    with tarfile.open(made(root / "train-0.tar"), "w") as tar:
        for number, name in enumerate([*CORNERS] * 4):
            label, path = number % 3, f"images/{number}.jpg"
            corners = draw(image := background(), name, (WIDTH / 2, HEIGHT / 2), 90)
            image.save(made(root / path))
            mask = Image.new("L", image.size)
            ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), label + 1)
            mask.save(made(root / "masks" / f"{number}.png"))
            table.append(f"{path},{name},{CORNERS[name]},A {name} has {CORNERS[name]} corners.")
            listing.append(f"{number}\t{label}\t{path}")
            jpeg = (root / path).read_bytes()
            record = struct.pack("<IfQQ", 0, label, number, 0) + jpeg
            records += (
                struct.pack("<II", 0xCED7230A, len(record)) + record + bytes(-len(record) % 4)
            )
            for extension, data in {"jpg": jpeg, "cls": b"%d" % label}.items():
                member = tarfile.TarInfo(f"{number}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    (root / "train.rec").write_bytes(records)
    (root / "train.lst").write_text("\n".join(listing))
    (root / "labels.csv").write_text("\n".join(table))
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(root / "labels.csv"), root / "labels.parquet")
    (root / "lines.txt").write_text("\n".join(row.split(",")[-1] for row in table[1:]))
    (root / "train.svm").write_text("".join(f"{n % 2} {n + 1}:0.5 20:1\n" for n in range(12)))
    (np.arange(1, 1001, dtype="<u2") % 50).tofile(root / "tokens.bin")  # 0 ends a document.


if __name__ == "__main__":
    makers = {
        each.__name__: each
        for each in (
            shapes,
            scenes,
            yolo,
            captions,
            corpus,
            chats,
            sounds,
            clips,
            recordings,
            formats,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=makers)
    for each in parser.parse_args().names:
        makers[each](Path("data", each))
