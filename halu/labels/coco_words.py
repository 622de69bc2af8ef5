"""These tables say which word counts as which of COCO's 80 categories.

The mapping is the definition of CHAIR, from "Object Hallucination in Image Captioning" (Rohrbach, Hendricks,
Burns, Darrell and Saenko, 2018; BSD-2-Clause), misspellings included. Adding a word would make our figures
incomparable with published ones. Categories are in COCO's order. Each also counts as itself, plurals are
derived, and "_" joins the words of a phrase.
"""

SYNONYMS = {
    "person": """
        adult baby baker bicyclist biker boy bride buyer caller camper chef child children cop cowboy
        coworker doctor drinker driver father female foreigner gentleman girl grandchild groom guy hunter
        kid lady male man mother offender officer passenger patient people pitcher player policeman
        politician rider serviceman shopper sister skateboarder skater skier snowboarder soldier solider
        student teenager thief traveler trespasser villager walker woman worker
    """,
    "bicycle": "bike minibike trike unicycle",
    "car": "automobile cab coupe hatchback jeep limo minivan sedan suv taxi taxicab van",
    "motorcycle": "moped motor_bike motor_cycle motorbike scooter",
    "airplane": "air_plane airbus aircraft biplane jet jetliner monoplane plane seaplane",
    "bus": "minibus trolley",
    "train": "caboose locomotive tramway",
    "truck": "firetruck hauler lorry pickup",
    "boat": """
        barge battleship canoe catamaran dinghy ferry ferryboat freighter houseboat kayak lifeboat liner
        motorboat paddleboat pontoon powerboat riverboat rowboat sailboard sailboat schooner ship skiff
        speedboat steamboat steamship trawler tugboat vessel watercraft yacht
    """,
    "traffic light": "stop_light stoplight street_light streetlight traffic_signal",
    "fire hydrant": "hydrant",
    "stop sign": "",
    "parking meter": "",
    "bench": "pew",
    "bird": """
        blackbird bluebird bluejay buzzard chickadee cockatiel cockatoo condor cormorant cowbird crow duck
        egret falcon finch flamingo fowl goose gosling gull heron hummingbird kingfisher loon lorikeet macaw
        magpie mallard oriole osprey ostrich owl parakeet parrot peacock peafowl pelican pheasant pigeon
        puffin quail raven robin rooster sandpiper seabird seagull shorebird songbird sparrow swan turkey
        vulture warbler waterbird waterfowl willet woodpecker
    """,
    "cat": "feline kitten tabby",
    "dog": """
        beagle brindle bulldog canine chihuahua cocker collie corgi dachshund doberman doggie doggy
        greyhound hound husky labrador mutt pitbull poodle pug pup puppy retriever rottweiler schnauzer
        sheepdog spaniel terrier weimaraner whippet
    """,
    "horse": """
        bronc bronco clydesdale colt equine foal mare mustang palomino pony racehorse stallion
    """,
    "sheep": "ewe goat lamb ram",
    "cow": "bison buffalo bull calf cattle heifer holstein ox oxen zebu",
    "elephant": "",
    "bear": "panda",
    "zebra": "",
    "giraffe": "",
    "backpack": "knapsack",
    "umbrella": "",
    "handbag": "briefcase purse wallet",
    "tie": "bow bow_tie",
    "suitcase": "luggage suit_case",
    "frisbee": "",
    "skis": "ski",
    "snowboard": "",
    "sports ball": "ball",
    "kite": "",
    "baseball bat": "",
    "baseball glove": "",
    "skateboard": "",
    "surfboard": "longboard shortboard skimboard wakeboard",
    "tennis racket": "racket",
    "bottle": "",
    "wine glass": "",
    "cup": "",
    "fork": "",
    "knife": "knive pocketknife",
    "spoon": "",
    "bowl": "container",
    "banana": "",
    "apple": "",
    "sandwich": "burger cheeseburger hamburger sub",
    "orange": "",
    "broccoli": "",
    "carrot": "",
    "hot dog": "",
    "pizza": "",
    "donut": "bagel doughnut",
    "cake": "cheesecake coffeecake cupcake pancake shortcake",
    "chair": "seat stool",
    "couch": "chesterfield futon loveseat recliner settee sofa",
    "potted plant": "houseplant",
    "bed": "",
    "dining table": "desk table",
    "toilet": "commode lavatory potty urinal",
    "tv": "monitor television televison",
    "laptop": "computer laptop_computer lenovo macbook netbook notebook",
    "mouse": "",
    "remote": "",
    "keyboard": "",
    "cell phone": "cellphone iphone mobile_phone phon phone smartphone telephone",
    "microwave": "",
    "oven": "stove stove_top_oven stovetop",
    "toaster": "",
    "sink": "",
    "refrigerator": "freezer fridge",
    "book": "",
    "clock": "",
    "vase": "",
    "scissors": "",
    "teddy bear": "teddybear",
    "hair drier": "hairdryer",
    "toothbrush": "",
}

_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")

PAIRS: dict[str, str | None] = {
    **{f"{age} {name}": name for age in ("baby", "adult") for name in _ANIMALS},
    **{f"{age} {name}": None for age in ("baby", "adult") for name in ("animal", "cub")},
    "passenger jet": "airplane",
    "passenger train": "train",
    "toilet seat": "toilet",
    "home plate": None,
    "train track": None,
}
"""Word pairs that the metric reads as one mention, or as none."""
