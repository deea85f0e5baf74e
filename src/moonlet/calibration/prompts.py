"""What a model is given to start from when it writes its own calibration text. Variety is all that matters here."""

# A model with a chat template answers these.
REQUESTS = (
    "Explain why the seasons change, and why they are reversed south of the equator.",
    "Write a JavaScript function that merges overlapping intervals, with tests.",
    "A train leaves at 9:40 and covers 315 km at 84 km/h. When does it arrive? Show every step.",
    "Write a short story about a lighthouse keeper who receives a letter meant for someone else.",
    "请介绍一下长江对中国历史和经济的影响。",
    "My landlord has not returned my deposit after two months. Draft a firm but polite email.",
    "Give me a JSON document that describes three products of an online shop, and then its JSON schema.",
    "Erkläre mir, wie eine Wärmepumpe funktioniert und wann sie sich lohnt.",
    "What were the causes of the fall of Constantinople? Compare the views of historians.",
    "My Linux server's disk is full. Which shell commands find the cause, and what do they print?",
    "Prove that there are infinitely many primes, and then that the square root of 2 is irrational.",
    "Dame una receta de lentejas para cuatro personas, con cantidades y tiempos.",
    "How do vaccines train the immune system? Use a table to compare the main kinds.",
    "Design SQL tables for a library, and write a query for the members with overdue books.",
    "I feel stuck in my job and cannot decide whether to go back to university. Help me think it through.",
    "Implement a ring buffer in Rust, and explain the ownership rules that it relies on.",
)

# Every model continues these as plain text.
OPENINGS = (
    "The Danube is the second longest river in Europe. It",
    "/* A hash table with open addressing. */\n#include <stdint.h>\n#include <stdlib.h>\n\n",
    '"You are late again," she said, without looking up from',
    "Abstract. We study the effect of soil temperature on",
    "Les élections municipales de dimanche ont",
    "\\section{Compact operators}\n\\begin{theorem}",
    "Shares of the largest carmakers fell on Tuesday after",
    "package org.example.billing;\n\nimport java.util.",
    "京都を訪れるなら、秋がおすすめです。",
    "Posted by gravel_rider, 3 hours ago\nHas anyone else had trouble with",
    "1. Definitions. In this Agreement,",
    '<!DOCTYPE html>\n<html lang="en">\n<head>\n',
    "Вечером мы долго сидели на кухне и",
    "A 58-year-old man presented with",
    "# Getting started\n\nThis guide shows how to deploy",
    "Problem 4. A fair die is rolled three times.",
)
