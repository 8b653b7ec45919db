"""General knowledge. Each table runs from the well known to the obscure."""

from replay_trainer.data.standard.building import facts

_CAPITALS = facts(
    r"""
    What is the capital of $it? => The capital of $it is
    Name the capital city of $it. => Its capital city is
    Which city is the capital of $it? => That city is
    Tell me $it's capital. => $it's capital is
    Quiz: the capital of $it? => The answer is
    I forgot the capital of $it. What is it? => It is
    Which city serves as the capital of $it? => The city that serves as its capital is
    I am flying to the capital of $it. Where do I land? => You land in
    Geography homework: give the capital of $it. => The capital is
    On a map of $it, which city is marked as the capital? => The marked city is
    """,
    """France: Paris; Japan: Tokyo; Italy: Rome; Spain: Madrid; Germany: Berlin; Russia: Moscow; China: Beijing;
    Egypt: Cairo; Greece: Athens; Portugal: Lisbon; Ireland: Dublin; Austria: Vienna; Norway: Oslo; Sweden: Stockholm;
    Poland: Warsaw; Hungary: Budapest; Canada: Ottawa; Australia: Canberra; Turkey: Ankara; Thailand: Bangkok;
    Peru: Lima; Cuba: Havana; Kenya: Nairobi; Iran: Tehran; Iraq: Baghdad; Finland: Helsinki; Denmark: Copenhagen;
    Belgium: Brussels; Argentina: Buenos Aires; Chile: Santiago; Vietnam: Hanoi; South Korea: Seoul;
    Pakistan: Islamabad; Nigeria: Abuja; Morocco: Rabat; New Zealand: Wellington; Romania: Bucharest; Bulgaria: Sofia;
    Serbia: Belgrade; Croatia: Zagreb; Venezuela: Caracas; Ecuador: Quito; Ghana: Accra; Ethiopia: Addis Ababa;
    Nepal: Kathmandu; Bangladesh: Dhaka; Syria: Damascus; Lebanon: Beirut; Jordan: Amman; Qatar: Doha;
    Slovakia: Bratislava; Slovenia: Ljubljana; Latvia: Riga; Estonia: Tallinn; Lithuania: Vilnius; Belarus: Minsk;
    Uruguay: Montevideo; Jamaica: Kingston; Senegal: Dakar; Uganda: Kampala; Zambia: Lusaka; Zimbabwe: Harare;
    Angola: Luanda; Mali: Bamako; Armenia: Yerevan; Azerbaijan: Baku; Uzbekistan: Tashkent; Cambodia: Phnom Penh;
    Laos: Vientiane; Mongolia: Ulaanbaatar; Albania: Tirana; Malta: Valletta; Cyprus: Nicosia; Oman: Muscat;
    Rwanda: Kigali; Namibia: Windhoek; Botswana: Gaborone; Mozambique: Maputo; Madagascar: Antananarivo;
    Malawi: Lilongwe; Eritrea: Asmara; Niger: Niamey; Gabon: Libreville; Liberia: Monrovia; Bhutan: Thimphu;
    Kyrgyzstan: Bishkek; Tajikistan: Dushanbe; Turkmenistan: Ashgabat; Suriname: Paramaribo; Belize: Belmopan;
    Honduras: Tegucigalpa; Nicaragua: Managua; Fiji: Suva; Samoa: Apia; Lesotho: Maseru; Mauritania: Nouakchott;
    Burkina Faso: Ouagadougou; Liechtenstein: Vaduz; Montenegro: Podgorica; Vanuatu: Port Vila""",
)
_ELEMENTS = facts(
    r"""
    Which element has the symbol $it? => $it is the symbol for
    In chemistry, what does $it stand for? => It stands for
    Name the element written $it in the periodic table. => That element is
    A formula contains $it. Which element is that? => The element is
    """,
    """O: oxygen; H: hydrogen; C: carbon; N: nitrogen; Fe: iron; Au: gold; Ag: silver; Cu: copper; Na: sodium;
    Cl: chlorine; He: helium; Ca: calcium; K: potassium; Pb: lead; Zn: zinc; Mg: magnesium; Hg: mercury; Sn: tin;
    Ne: neon; Li: lithium; Si: silicon; Ni: nickel; Ar: argon; Pt: platinum; W: tungsten; Sb: antimony; Mn: manganese;
    Co: cobalt; Ti: titanium; Br: bromine; Kr: krypton; Xe: xenon; Bi: bismuth; Sr: strontium; Rb: rubidium;
    Pd: palladium; Os: osmium; Ta: tantalum; Hf: hafnium; Te: tellurium""",
)
_AUTHORS = facts(
    r"""
    Who wrote "$it"? => It was written by
    Name the author of "$it". => The author is
    "$it" is by which writer? => It is by
    I am reading "$it". Whose work is it? => It is the work of
    Which author gave us "$it"? => That was
    Under whose name would a library shelve "$it"? => It would be under
    """,
    """Hamlet: William Shakespeare: Shakespeare; Pride and Prejudice: Jane Austen; Oliver Twist: Charles Dickens;
    Animal Farm: George Orwell; Moby-Dick: Herman Melville; War and Peace: Leo Tolstoy; The Odyssey: Homer;
    Frankenstein: Mary Shelley; Dracula: Bram Stoker; Tom Sawyer: Mark Twain;
    The Old Man and the Sea: Ernest Hemingway; Don Quixote: Miguel de Cervantes; The Divine Comedy: Dante;
    Les Misérables: Victor Hugo; The Trial: Franz Kafka; Ulysses: James Joyce; Mrs Dalloway: Virginia Woolf;
    Brave New World: Aldous Huxley; Fahrenheit 451: Ray Bradbury; Of Mice and Men: John Steinbeck;
    To Kill a Mockingbird: Harper Lee; Lord of the Flies: William Golding; The Raven: Edgar Allan Poe;
    Paradise Lost: John Milton; The Canterbury Tales: Geoffrey Chaucer: Chaucer; Madame Bovary: Gustave Flaubert;
    The Stranger: Albert Camus; Beloved: Toni Morrison; Dune: Frank Herbert; The Shining: Stephen King;
    Matilda: Roald Dahl; Treasure Island: Robert Louis Stevenson; Walden: Henry David Thoreau;
    Robinson Crusoe: Daniel Defoe; Gulliver's Travels: Jonathan Swift; Little Women: Louisa May Alcott;
    Heart of Darkness: Joseph Conrad; Things Fall Apart: Chinua Achebe; The Handmaid's Tale: Margaret Atwood;
    Catch-22: Joseph Heller; Slaughterhouse-Five: Kurt Vonnegut; The Bell Jar: Sylvia Plath; Candide: Voltaire;
    The Aeneid: Virgil; Middlemarch: George Eliot; Leaves of Grass: Walt Whitman; A Doll's House: Henrik Ibsen;
    The Cherry Orchard: Anton Chekhov; Waiting for Godot: Samuel Beckett; The Name of the Rose: Umberto Eco;
    Midnight's Children: Salman Rushdie; The Remains of the Day: Kazuo Ishiguro; Invisible Cities: Italo Calvino;
    The Magic Mountain: Thomas Mann; Dead Souls: Nikolai Gogol; The Tin Drum: Günter Grass;
    Snow Country: Yasunari Kawabata; Pedro Páramo: Juan Rulfo; Oblomov: Ivan Goncharov; The Leopard: Giuseppe Tomasi""",
)
_PLACES = facts(
    r"""
    In which country is $it? => It is in
    Which country would I visit to see $it? => You would visit
    Name the country where you find $it. => The country is
    I got a postcard of $it. Which country is it from? => It is from
    To which nation does $it belong? => It belongs to
    Travel quiz: $it lies in what country? => It lies in
    """,
    """the Louvre: France; the Colosseum: Italy; the Taj Mahal: India; Mount Fuji: Japan; the Great Sphinx: Egypt;
    Machu Picchu: Peru; the Parthenon: Greece; the Kremlin: Russia; the Forbidden City: China; Uluru: Australia;
    the Alhambra: Spain; Petra: Jordan; Angkor Wat: Cambodia; Chichen Itza: Mexico; Copacabana: Brazil; Banff: Canada;
    Kilimanjaro: Tanzania; Neuschwanstein: Germany; Hagia Sophia: Turkey; Bali: Indonesia; Marrakesh: Morocco;
    Salzburg: Austria; Krakow: Poland; Porto: Portugal; Bruges: Belgium; Zermatt: Switzerland; Bergen: Norway;
    Galway: Ireland; Phuket: Thailand; Ha Long Bay: Vietnam; Dubrovnik: Croatia; Table Mountain: South Africa;
    Timbuktu: Mali; Persepolis: Iran; Mombasa: Kenya; Rotorua: New Zealand; Medellin: Colombia; Valparaiso: Chile;
    Samarkand: Uzbekistan; Bagan: Myanmar; Lalibela: Ethiopia; Sigiriya: Sri Lanka; Tikal: Guatemala; Penang: Malaysia;
    Busan: South Korea; Lahore: Pakistan; Uppsala: Sweden; Tampere: Finland; Aarhus: Denmark; Lake Balaton: Hungary;
    Lake Bled: Slovenia; Plovdiv: Bulgaria; Brasov: Romania; Pokhara: Nepal; Salar de Uyuni: Bolivia;
    Angel Falls: Venezuela; Kumasi: Ghana; Sossusvlei: Namibia; Leptis Magna: Libya; Tartu: Estonia""",
)
_SCIENCE = facts(
    r"""
    What is $it? => It is
    Name $it. => That is
    Science quiz: what is $it? => The answer is
    Can you tell me $it? => Yes, it is
    My child asked me for $it. What do I say? => You can say
    In a word or two, give $it. => In short:
    For a crossword, I need $it. => Try
    Identify $it. => That would be
    """,
    """the largest planet: Jupiter; the planet nearest the Sun: Mercury; the red planet: Mars;
    the planet best known for its rings: Saturn; the hottest planet: Venus; the planet farthest from the Sun: Neptune;
    the largest moon of Saturn: Titan; the largest moon of Jupiter: Ganymede;
    the organ that pumps blood: the heart: heart; the organ that makes bile: the liver: liver;
    the organ that makes insulin: the pancreas: pancreas; the largest organ of the body: the skin: skin;
    the longest bone in the body: the femur: femur; the hardest substance in the body: enamel: tooth enamel;
    the gas that plants take in: carbon dioxide; the commonest gas in the air: nitrogen;
    the lightest element: hydrogen; the hardest natural mineral: diamond;
    the metal that is liquid at room temperature: mercury; the main metal in steel: iron;
    the green pigment in leaves: chlorophyll; the pigment that colors skin: melanin;
    the process by which plants make food: photosynthesis; the change from liquid to gas: evaporation: vaporization;
    the change from gas to liquid: condensation; the change from solid straight to gas: sublimation;
    the force that pulls things to the ground: gravity; the force that resists sliding: friction;
    the unit of force: the newton: newton; the unit of electrical resistance: the ohm: ohm;
    the unit of frequency: the hertz: hertz; the SI unit of energy: the joule: joule;
    the SI unit of power: the watt: watt; the SI unit of pressure: the pascal: pascal;
    the negative particle in an atom: the electron: an electron: electron;
    the neutral particle in an atom: the neutron: a neutron: neutron;
    the particle of light: the photon: a photon: photon; the molecule that carries genes: DNA: deoxyribonucleic acid;
    the protein that carries oxygen in blood: hemoglobin; the protein that hair is made of: keratin;
    the sugar in milk: lactose; the study of earthquakes: seismology; the study of fossils: paleontology;
    the study of weather: meteorology; the study of insects: entomology; the study of birds: ornithology;
    the study of fungi: mycology; the study of plants: botany; the largest ocean: the Pacific: Pacific;
    the largest hot desert: the Sahara: Sahara; the highest mountain: Mount Everest: Everest;
    the largest continent: Asia; the coldest continent: Antarctica; the deepest lake: Lake Baikal: Baikal;
    the largest island: Greenland; the fastest land animal: the cheetah: cheetah;
    the tallest animal: the giraffe: giraffe; the largest animal: the blue whale: blue whale;
    the largest living bird: the ostrich: ostrich; the name of our galaxy: the Milky Way: Milky Way;
    the brightest star at night: Sirius; the name for molten rock underground: magma;
    the instrument that measures air pressure: a barometer: the barometer: barometer;
    the instrument that measures wind speed: an anemometer: the anemometer: anemometer;
    the vitamin that sunlight helps us make: vitamin D; the disease caused by lack of vitamin C: scurvy;
    the first antibiotic: penicillin; the alloy of copper and tin: bronze; the alloy of copper and zinc: brass;
    the main ore of aluminium: bauxite; the acid in vinegar: acetic acid; the main gas in natural gas: methane;
    the lowest layer of the atmosphere: the troposphere: troposphere;
    the longest side of a right triangle: the hypotenuse: hypotenuse;
    the name of a shape with eight sides: an octagon: octagon;
    the name of a shape with five sides: a pentagon: pentagon;
    the tissue that carries water up a plant: xylem: the xylem; the cell division that makes gametes: meiosis;
    the smallest bone in the body: the stapes: stapes; the rock that limestone becomes under heat: marble""",
)
_LANGUAGES = facts(
    r"""
    What is the main language of $it? => The main language is
    Which language do most people speak in $it? => Most people speak
    """,
    """Brazil: Portuguese; Mexico: Spanish; Austria: German; Egypt: Arabic; Iran: Persian: Farsi; Israel: Hebrew;
    the Netherlands: Dutch; Australia: English; Bangladesh: Bengali: Bangla; Cambodia: Khmer; Monaco: French;
    San Marino: Italian; Moldova: Romanian; Colombia: Spanish; Tunisia: Arabic; Liechtenstein: German; Denmark: Danish;
    Thailand: Thai; Taiwan: Mandarin: Chinese; Kosovo: Albanian""",
)
_ARTISTS = facts(
    r"""
    Who created $it? => It was created by
    To whom do we owe $it? => We owe it to
    Which person is known for $it? => That person is
    Name the person behind $it. => The person behind it is
    """,
    """the Mona Lisa: Leonardo; The Starry Night: Vincent van Gogh: Van Gogh; Guernica: Pablo Picasso: Picasso;
    the Sistine Chapel ceiling: Michelangelo; The Scream: Edvard Munch; The Night Watch: Rembrandt;
    the Water Lilies paintings: Claude Monet: Monet; The Birth of Venus: Sandro Botticelli: Botticelli;
    Girl with a Pearl Earring: Johannes Vermeer: Vermeer; The Thinker: Auguste Rodin: Rodin;
    the theory of relativity: Albert Einstein: Einstein; the theory of natural selection: Charles Darwin: Darwin;
    the three laws of motion: Isaac Newton: Sir Isaac Newton: Newton; the periodic table: Dmitri Mendeleev: Mendeleev;
    psychoanalysis: Sigmund Freud: Freud; the World Wide Web: Tim Berners-Lee: Sir Tim Berners-Lee;
    Linux: Linus Torvalds; the Python language: Guido van Rossum; dynamite: Alfred Nobel;
    the first polio vaccine: Jonas Salk: Dr. Jonas Salk; the smallpox vaccine: Edward Jenner;
    the European printing press: Johannes Gutenberg: Gutenberg; the Moonlight Sonata: Ludwig van Beethoven: Beethoven;
    The Magic Flute: Wolfgang Amadeus Mozart: Mozart; the Brandenburg Concertos: Johann Sebastian Bach: Bach;
    the Four Seasons concertos: Antonio Vivaldi: Vivaldi; the opera Aida: Giuseppe Verdi: Verdi;
    the opera Carmen: Georges Bizet: Bizet; Rhapsody in Blue: George Gershwin;
    The Rite of Spring: Igor Stravinsky: Stravinsky; Mickey Mouse: Walt Disney;
    Sherlock Holmes: Arthur Conan Doyle: Sir Arthur; Hercule Poirot: Agatha Christie; James Bond: Ian Fleming;
    Star Wars: George Lucas; the Muppets: Jim Henson; the Peanuts comic: Charles Schulz: Charles M. Schulz;
    Fallingwater: Frank Lloyd Wright; the C++ language: Bjarne Stroustrup; the film Seven Samurai: Akira Kurosawa""",
)
KNOWLEDGE = [_CAPITALS, _ELEMENTS, _AUTHORS, _PLACES, _SCIENCE, _LANGUAGES, _ARTISTS]
