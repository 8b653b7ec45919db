"""Other languages than English, and English as plain text, with no chat template."""

from replay_trainer.data.standard.building import Draw, Values, facts, kind, table
from replay_trainer.data.standard.words import CITIES, NAMES

_TONGUES = ["French", "Spanish", "German", "Italian"]
_WORDS = table(
    """dog: chien: perro: Hund: cane; cat: chat: gato: Katze: gatto; water: eau: agua: Wasser: acqua;
    house: maison: casa: Haus: casa; book: livre: libro: Buch: libro; milk: lait: leche: Milch: latte;
    sun: soleil: sol: Sonne: sole; moon: lune: luna: Mond: luna; night: nuit: noche: Nacht: notte;
    red: rouge: rojo: rot: rosso; green: vert: verde: grün: verde; black: noir: negro: schwarz: nero;
    white: blanc: blanco: weiß: bianco; cheese: fromage: queso: Käse: formaggio; apple: pomme: manzana: Apfel: mela;
    tree: arbre: árbol: Baum: albero; horse: cheval: caballo: Pferd: cavallo; fire: feu: fuego: Feuer: fuoco;
    snow: neige: nieve: Schnee: neve; rain: pluie: lluvia: Regen: pioggia; window: fenêtre: ventana: Fenster: finestra;
    door: porte: puerta: Tür: porta; brother: frère: hermano: Bruder: fratello;
    sister: sœur: hermana: Schwester: sorella; school: école: escuela: Schule: scuola; king: roi: rey: König: re;
    heart: cœur: corazón: Herz: cuore; egg: œuf: huevo: Ei: uovo; flower: fleur: flor: Blume: fiore;
    star: étoile: estrella: Stern: stella; week: semaine: semana: Woche: settimana;
    church: église: iglesia: Kirche: chiesa; bridge: pont: puente: Brücke: ponte;
    knife: couteau: cuchillo: Messer: coltello; spoon: cuillère: cuchara: Löffel: cucchiaio;
    cloud: nuage: nube: Wolke: nuvola; bee: abeille: abeja: Biene: ape; knee: genou: rodilla: Knie: ginocchio;
    onion: oignon: cebolla: Zwiebel: cipolla; mirror: miroir: espejo: Spiegel: specchio"""
)


@kind(
    r"""
    Translate the $tongue word "$word" into English. => In English it is "
    What does "$word" mean in $tongue? => It means "
    Give the English for the $tongue "$word". => The English word is "
    I saw "$word" in a $tongue text. What is it in English? => It translates to "
    $tongue to English: $word => The translation is "
    My $tongue friend said "$word". What did she mean? => She meant "
    Vocabulary test, $tongue: "$word" is which English word? => It is "
    Help me understand the $tongue term "$word". => In English, that is "
    Look up "$word" in a $tongue dictionary. => The dictionary gives "
    Put "$word" ($tongue) into plain English. => In plain English: "
    """
)
def _into_english(draw: Draw) -> Values:
    row, at = draw.own(_WORDS), draw.number(0, 3)
    return {"tongue": _TONGUES[at], "word": row[at + 1], "answer": row[0]}


@kind(
    r"""
    How do you say "$word" in $tongue? => In $tongue you say "
    Translate "$word" into $tongue. => In $tongue it is "
    What is the $tongue word for "$word"? => The $tongue word is "
    Give me "$word" in $tongue, without an article. => It is "
    English to $tongue: $word => The translation is "
    I am learning $tongue. Teach me the word for "$word". => The word is "
    Which $tongue word means "$word"? => That word is "
    Write the $tongue for "$word". => The $tongue is "
    On a flashcard, "$word" is on the front. What $tongue is on the back? => The back says "
    Render "$word" as one $tongue word. => As one word: "
    """
)
def _from_english(draw: Draw) -> Values:
    row, at = draw.own(_WORDS), draw.number(0, 3)
    return {"tongue": _TONGUES[at], "word": row[0], "answer": row[at + 1]}


@kind(
    r"""
    $a habite à $x. $b habite à $y. $c habite à $z. Qui habite à $city ? => C'est
    $a travaille à $x, $b à $y et $c à $z. Qui travaille à $city ? => La réponse est
    $a vive en $x. $b vive en $y. $c vive en $z. ¿Quién vive en $city? => La respuesta es
    $a nació en $x, $b en $y y $c en $z. ¿Quién nació en $city? => Fue
    $a wohnt in $x. $b wohnt in $y. $c wohnt in $z. Wer wohnt in $city? => Dort wohnt
    $a kommt aus $x, $b aus $y und $c aus $z. Wer kommt aus $city? => Das ist
    $a abita a $x. $b abita a $y. $c abita a $z. Chi abita a $city? => Ci abita
    $a studia a $x, $b a $y e $c a $z. Chi studia a $city? => La risposta è
    $a mora em $x. $b mora em $y. $c mora em $z. Quem mora em $city? => Quem mora lá é
    $a trabalha em $x, $b em $y e $c em $z. Quem trabalha em $city? => A resposta é
    $a住在$x。$b住在$y。$c住在$z。谁住在$city？ => 答案是
    $a在$x工作，$b在$y工作，$c在$z工作。谁在$city工作？ => 是
    """
)
def _reading(draw: Draw) -> Values:
    names, cities, at = draw.some(NAMES, 3), draw.some(CITIES, 3), draw.by_level(0, 2, 1)
    values = dict(zip("abcxyz", names + cities, strict=True))
    return values | {"city": cities[at], "answer": names.pop(at), "wrong": names}


_SERIES = table(
    """French: lundi mardi mercredi jeudi vendredi samedi dimanche;
    French: un deux trois quatre cinq six sept huit neuf dix;
    French: janvier février mars avril mai juin juillet août septembre octobre;
    Spanish: lunes martes miércoles jueves viernes sábado domingo;
    Spanish: uno dos tres cuatro cinco seis siete ocho nueve diez;
    Spanish: enero febrero marzo abril mayo junio julio agosto septiembre octubre;
    German: Montag Dienstag Mittwoch Donnerstag Freitag Samstag Sonntag;
    German: eins zwei drei vier fünf sechs sieben acht neun zehn;
    Italian: uno due tre quattro cinque sei sette otto nove dieci;
    Italian: lunedì martedì mercoledì giovedì venerdì sabato domenica;
    Italian: gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre;
    Dutch: maandag dinsdag woensdag donderdag vrijdag zaterdag zondag;
    Dutch: een twee drie vier vijf zes zeven acht negen tien;
    Portuguese: janeiro fevereiro março abril maio junho julho agosto setembro outubro;
    Russian: один два три четыре пять шесть семь восемь девять десять;
    Polish: jeden dwa trzy cztery pięć sześć siedem osiem"""
)
_STEPS = [
    (tongue, *run) for tongue, text in _SERIES for run in zip(*(text.split()[at:] for at in range(3)), strict=False)
]


@kind(
    r"""
    Continue in $tongue: $first, $second => $first, $second,
    In $tongue, what comes after $first and $second? => After them comes "
    Say the next $tongue word in the series $first, $second. => The next word is "
    Complete this $tongue list: $first, $second, ... => The list goes $first, $second,
    A child recites in $tongue: "$first, $second". What follows? => What follows is "
    Carry on, still in $tongue: $first, $second => Carrying on: $first, $second,
    Fill the gap ($tongue): $first, $second, __ => The gap is "
    Add one more to the $tongue sequence $first, $second. => One more makes $first, $second,
    """
)
def _series(draw: Draw) -> Values:
    return dict(zip(("tongue", "first", "second", "answer"), draw.own(_STEPS), strict=True))


LANGUAGES = [_into_english, _from_english, _reading, _series]

_OPPOSITES = facts(
    r"""
    The opposite of $it is
    An antonym of $it is
    Up is to down as $it is to
    Good and bad, yes and no, $it and
    The word "$it" means the reverse of "
    Opposites: in - out, on - off, $it -
    """,
    """hot: cold; big: small: little; fast: slow; rich: poor; happy: sad: unhappy; dark: light: bright; wet: dry;
    strong: weak; early: late; full: empty; heavy: light; hard: soft: easy; high: low; long: short; young: old;
    clean: dirty; thick: thin; true: false; open: closed: close: shut; love: hate; win: lose; buy: sell; push: pull;
    north: south; east: west; left: right; first: last; day: night; war: peace; inside: outside; before: after;
    above: below; always: never; cheap: expensive; deep: shallow; wide: narrow; loud: quiet: soft; rough: smooth;
    safe: dangerous: unsafe; alive: dead; asleep: awake; guilty: innocent; male: female; major: minor;
    maximum: minimum; import: export; increase: decrease; accept: reject: refuse; remember: forget;
    arrive: depart: leave; victory: defeat; success: failure; ancient: modern; temporary: permanent;
    vertical: horizontal; optimist: pessimist; convex: concave; ascend: descend; inhale: exhale; superior: inferior""",
    is_plain=True,
)
_PAST = facts(
    r"""
    Today I $it. Yesterday I
    The past tense of "$it" is "
    walk - walked, see - saw, $it -
    We $it every week, and last week we also
    In the simple past, the verb "$it" becomes "
    Present: they play. Past: they played. Present: they $it. Past: they
    """,
    """go: went; eat: ate; run: ran; write: wrote; drink: drank; sing: sang; swim: swam; drive: drove; speak: spoke;
    take: took; give: gave; buy: bought; think: thought; teach: taught; catch: caught; bring: brought; fly: flew;
    grow: grew; throw: threw; draw: drew; sleep: slept; keep: kept; feel: felt; meet: met; sit: sat; stand: stood;
    win: won; lose: lost; pay: paid; sell: sold; tell: told; build: built; send: sent; spend: spent; find: found;
    fight: fought; ride: rode; rise: rose; choose: chose; break: broke; steal: stole; wear: wore; hide: hid; dig: dug;
    feed: fed; lead: led; hold: held; shake: shook; freeze: froze; bite: bit; blow: blew; sweep: swept; seek: sought;
    spin: spun; swing: swung; weep: wept; creep: crept; cling: clung; flee: fled; grind: ground""",
    is_plain=True,
)
_SAYINGS = facts(
    r"""
    Proverb: $it
    As the saying goes, "$it
    My grandmother always said: $it
    There is an old proverb: $it
    He shrugged. "$it
    The sign on the wall read, "$it
    """,
    """Better late than: never; Practice makes: perfect; Actions speak louder than: words; Honesty is the best: policy;
    The early bird catches the: worm; Don't judge a book by its: cover; Every cloud has a silver: lining;
    Look before you: leap; Two wrongs don't make a: right; Better safe than: sorry; Laughter is the best: medicine;
    The pen is mightier than the: sword; Rome wasn't built in a: day; Where there's a will, there's a: way;
    A picture is worth a thousand: words; Don't put all your eggs in one: basket; All that glitters is not: gold;
    Curiosity killed the: cat; Birds of a feather flock: together; Blood is thicker than: water; No pain, no: gain;
    Necessity is the mother of: invention; A stitch in time saves: nine; Too many cooks spoil the: broth: soup;
    Beauty is in the eye of the: beholder; Absence makes the heart grow: fonder; Haste makes: waste;
    A rolling stone gathers no: moss; Let sleeping dogs: lie; Slow and steady wins the: race; Great minds think: alike;
    Don't bite the hand that: feeds; Out of sight, out of: mind; Strike while the iron is: hot; Easy come, easy: go;
    Where there's smoke, there's: fire; Beggars can't be: choosers; A watched pot never: boils;
    Fortune favors the: bold: brave; Don't cry over spilled: milk; A penny saved is a penny: earned;
    Still waters run: deep; Ignorance is: bliss; The grass is always: greener; Many hands make light: work;
    Home is where the: heart; Variety is the spice of: life; Familiarity breeds: contempt; Time heals all: wounds;
    A leopard cannot change its: spots; Silence is: golden; Charity begins at: home; Make hay while the sun: shines;
    It takes two to: tango; Old habits die: hard; Brevity is the soul of: wit; Once bitten, twice: shy;
    Pride comes before a: fall; A bad workman blames his: tools; The squeaky wheel gets the: grease: oil""",
    is_plain=True,
)
_EVERYDAY = facts(
    r"""
    $it
    Everyone knows that. $it
    From a children's book: $it
    Fact of the day. $it
    The teacher wrote on the board: "$it
    Lesson 4\n\n$it
    "It's simple," she said. "$it
    Did you know? $it
    """,
    """Bees collect nectar to make: honey; A baby cat is called a: kitten; A baby dog is called a: puppy: pup;
    Spiders catch flies in their: webs: web; When water freezes it turns into: ice; We hear with our: ears;
    We smell with our: nose: noses; A caterpillar turns into a: butterfly; A tadpole grows into a: frog;
    The sun rises in the: east; Wine is made from: grapes: fermented; Wool comes from: sheep; A week has seven: days;
    An hour has sixty: minutes; The season after winter is: spring; Fish breathe through their: gills;
    A person who flies a plane is a: pilot; A doctor for teeth is called a: dentist; Acorns grow on: oak;
    You unlock a door with a: key; Lightning is followed by: thunder; A triangle has three: sides: angles;
    Your mother's brother is your: uncle; Your father's sister is your: aunt; A king's wife is the: queen;
    Blue and yellow paint mix to make: green; Red and white paint mix to make: pink; A baby cow is a: calf;
    A baby sheep is a: lamb; A young horse is called a: foal: colt; Birds lay their eggs in a: nest;
    A hundred years make a: century; Ten years make a: decade; Twelve of something is a: dozen;
    Raisins are dried: grapes; Prunes are dried: plums; Meat from a pig is called: pork;
    Meat from a deer is called: venison; A group of wolves is a: pack; A group of lions is a: pride;
    An elephant's long nose is its: trunk; A kangaroo carries its baby in a: pouch; A camel stores fat in its: hump;
    Pandas mostly eat: bamboo; You hit a nail with a: hammer; You sweep the floor with a: broom;
    You borrow books from a: library; Ships are warned of rocks by a: lighthouse;
    Far-off stars are seen through a: telescope; Tiny cells are seen through a: microscope;
    Temperature is measured with a: thermometer; A person who sells meat is a: butcher;
    Leaking pipes are fixed by a: plumber; An orchestra is led by a: conductor;
    Bread rises because of: yeast: the yeast; Glass is made by melting: sand: silica;
    Cider is made from: apples: fermented; Chocolate is made from: cocoa: cacao; Pearls are found inside: oysters;
    Beavers block rivers by building: dams; The yellow part of an egg is the: yolk;
    The joint in the middle of the arm is the: elbow; The first meal of the day is: breakfast;
    Land with water all around it is an: island; An animal that eats only plants is a: herbivore;
    A child with no parents is an: orphan; A woman whose husband has died is a: widow; The plural of mouse is: mice;
    The plural of tooth is: teeth; The plural of goose is: geese; A female deer is called a: doe;
    A male chicken is called a: rooster: cock; A horse's foot is called a: hoof; A book of maps is an: atlas;
    Bees live together in a: hive: colony; Horses are kept in a: stable: barn;
    A knight's metal suit is called: armor: armour; Tofu is made from: soybeans: soy;
    The day before today was: yesterday; A blacksmith hammers iron on an: anvil""",
    is_plain=True,
)


@kind(
    r"""
    When $a and $b went to the market, $b gave a coin to
    After $a and $b finished lunch, $b passed the bill to
    $a and $b were on the train. $b handed a ticket to
    While $a and $b were working, $b said something to
    $a knocked, and $b opened the door. "Come in," $b said to
    $a phoned $b twice. In the evening, $b finally called back and apologised to
    "Hello, $a," said $b.\n"Hello,
    "Is that you, $b?" asked $a.\n"Yes, it's me,
    $b owed $a some money, so on Friday $b paid
    $a lent $b a bicycle. A week later, $b returned it to
    The final was between $a and $b. $b lost, so the winner was
    Only $a and $b had a key. It was not $b, so it must have been
    $a waved from the bridge. Down in the boat, $b looked up and waved back at
    $a had cooked all day for $b, and after dinner $b thanked
    """,
    is_plain=True,
)
def _other_person(draw: Draw) -> Values:
    a, b = draw.some(NAMES, 2)
    return {"a": a, "b": b, "answer": a, "wrong": [b]}


PLAIN_TEXT = [_OPPOSITES, _PAST, _SAYINGS, _EVERYDAY, _other_person]
