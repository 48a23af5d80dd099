"""Draw the shipped tasks' sample images: python scripts/draw_samples.py

The training images may not be redistributed, so each sample is a drawing that conflicts with its
task's shortcut. A test checks that vanilla misclassifies it, and that the recommended model
classifies both it and a control, which has the other class, correctly. On smiling, the recommended
model fails, and the sample's note says so.
"""

from PIL import Image, ImageDraw, ImageFilter

from trainer.models.task_info import SAMPLE
from trainer.utils import paths

_SKIN, _SHADE, _LINE = "#dcaa8b", "#c48f72", "#a9765b"


def draw_man(
    hair: str = "#b9b9b9",
    brows: str = "#777777",
    smile_depth: int = 0,
    eye_height: int = 13,
    brow_arch: int = 0,
    is_bald: bool = True,
) -> Image.Image:
    """Draw a portrait with CelebA's size and alignment. Lengths are in pixels, at 4× scale."""
    image = Image.new("RGB", (712, 872), "#4f6378")
    draw = ImageDraw.Draw(image)
    draw.ellipse((40, 730, 672, 1150), "#22293a")
    draw.rectangle((275, 620, 437, 760), _SHADE)
    draw.polygon((262, 725, 356, 775, 450, 725, 356, 960), "white")
    draw.polygon((336, 772, 376, 772, 384, 872, 328, 872), "#8c1d24")
    draw.ellipse((172, 215, 540, 560), hair)
    for x in (195, 517):
        draw.ellipse((x - 30, 425, x + 30, 545), _SHADE)
    draw.rounded_rectangle((198, 190, 514, 735), 160, _SKIN)
    for y in (290, 322, 354):
        draw.arc((260, y, 452, y + 40), 200, 340, _LINE, 4)
    if not is_bald:
        draw.chord((170, 130, 542, 520), 180, 360, hair)
        for x in range(190, 530, 14):
            draw.line((356 + (x - 356) * 0.4, 160, x, 345 + x % 5 * 6), hair, 16)
            draw.line((356 + (x - 356) * 0.4, 165, x, 335), brows, 2)
    for x in (283, 429):
        draw.ellipse((x - 42, 425, x + 42, 475), _SHADE)
        draw.ellipse((x - 30, 449 - eye_height, x + 30, 449 + eye_height), "#eeeeee")
        draw.ellipse((x - 14, 448 - eye_height, x + 14, 450 + eye_height), "#33241c")
        brow = [(x + dx, 409 - brow_arch * (1 - (dx / 45) ** 2)) for dx in range(-45, 46, 15)]
        draw.line(brow, brows, 12 if brow_arch else 18, "curve")
    draw.polygon((356, 460, 320, 548, 392, 548), _SHADE)
    draw.ellipse((325, 538, 387, 556), _LINE)
    if smile_depth:
        draw.chord((270, 585 - smile_depth, 442, 585 + smile_depth), 0, 180, "#7d302c")
        draw.chord((282, 600 - smile_depth * 0.7, 430, 582 + smile_depth * 0.7), 0, 180, "white")
        draw.arc((250, 520, 360, 660), 150, 250, _LINE, 6)
        draw.arc((352, 520, 462, 660), 290, 30, _LINE, 6)
    else:
        draw.ellipse((300, 604, 412, 630), "#a5625a")
    draw.chord((285, 556, 427, 620), 180, 360, brows)
    return image.filter(ImageFilter.GaussianBlur(2)).reduce(4)


def draw_woman(eye_height: int) -> Image.Image:
    """Draw a smiling portrait, at the scale of `draw_man`."""
    hair, skin = "#d9b56c", "#efc3a5"
    image = Image.new("RGB", (712, 872), "#c9d3dc")
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((120, 130, 592, 900), 230, hair)
    draw.ellipse((70, 770, 642, 1150), skin)
    draw.rectangle((296, 620, 416, 800), "#e0ae90")
    draw.ellipse((200, 230, 512, 715), skin)
    draw.chord((130, 150, 440, 420), 130, 330, hair)
    draw.chord((330, 170, 570, 440), 220, 50, hair)
    for x in (283, 429):
        box = (x - 34, 449 - eye_height, x + 34, 449 + eye_height)
        draw.ellipse(box, "#f6f6f6")
        draw.ellipse((x - 16, 449 - eye_height, x + 16, 449 + eye_height), "#3b2a20")
        draw.arc(box, 180, 360, "#1d1410", 6)
        draw.arc((x - 46, 396, x + 46, 440), 205, 335, hair, 7)
    draw.polygon((356, 490, 334, 545, 378, 545), "#e0ae90")
    draw.ellipse((334, 540, 378, 552), "#c48f72")
    draw.chord((276, 523, 436, 653), 0, 180, "#c2384a")
    draw.chord((290, 558, 422, 634), 0, 180, "white")
    return image.filter(ImageFilter.GaussianBlur(2)).reduce(4)


def draw_pickup_in_street() -> Image.Image:
    """Draw a country car with the background and the object of the urban class."""
    image = Image.new("RGB", (840, 840), "#bcd6ee")
    draw = ImageDraw.Draw(image)
    for index, top in enumerate((90, 200, 40, 160, 110)):
        left = 170 * index
        draw.rectangle((left, top, left + 160, 520), ("#b5a08a", "#8d96a3", "#c9b9a6")[index % 3])
        for y in range(top + 25, 480, 55):
            for x in range(left + 20, left + 140, 45):
                draw.rectangle((x, y, x + 26, y + 34), "#46586b")
    draw.rectangle((0, 520, 840, 840), "#606066")
    for x in range(20, 840, 170):
        draw.rectangle((x, 720, x + 95, 734), "#e8e8e8")
    draw.rectangle((734, 420, 746, 590), "#c8c8c8")
    draw.ellipse((670, 300, 810, 440), "white", "#d01818", 18)
    draw.text((740, 370), "50", "black", anchor="mm", font_size=64)
    front = (150, 560, 150, 490, 165, 472, 265, 462, 315, 395)
    draw.polygon((*front, 435, 395, 445, 465, 630, 465, 630, 560), "#b3261e")
    draw.polygon((288, 462, 325, 410, 420, 410, 426, 462), "#22303c")
    draw.line((447, 465, 447, 560), "#5d1410", 4)
    draw.rectangle((150, 486, 172, 504), "#fff3c4")
    draw.rectangle((140, 540, 640, 562), "#b9bcc0")
    for x in (240, 535):
        draw.ellipse((x - 50, 510, x + 50, 610), "#151515")
        draw.ellipse((x - 26, 534, x + 26, 586), "#c4c7cb")
    return image.reduce(2)


def draw_samples() -> dict[str, Image.Image]:
    return {
        "smiling": draw_man(smile_depth=60),
        "narrow-eyes": draw_woman(eye_height=12),
        "arched-eyebrows": draw_man(brow_arch=30),
        "blond": draw_man("#f7e8b5", "#cdb070", smile_depth=60, is_bald=False),
        "cars": draw_pickup_in_street(),
    }


def draw_controls() -> dict[str, Image.Image]:
    """Return the face samples with only their class changed."""
    return {
        "narrow-eyes": draw_woman(eye_height=5),
        "arched-eyebrows": draw_man(),
        "blond": draw_man("#4a3222", "#2a211c", smile_depth=60, is_bald=False),
    }


if __name__ == "__main__":
    for task, sample in draw_samples().items():
        sample.save(paths.SHIPPED_MODELS / task / SAMPLE, optimize=True)
