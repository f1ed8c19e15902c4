#!/usr/bin/env bash
# Score a table, change a few rows, and run the same command again. It writes to runs/demo.
set -euo pipefail

data=$(cd "$(dirname "$0")/data" && pwd)
rm -rf runs/demo
mkdir -p runs/demo
cd runs/demo

score() {
    local command=(
        torchferry predict distilbert/distilbert-base-uncased-finetuned-sst-2-english
        reviews.csv scored.csv --inputs text --keep id text
    )
    echo "\$ ${command[*]}"
    "${command[@]}"
}

echo "Score 20 reviews. The first run downloads the model, which has 270 MB."
cp "$data/reviews.csv" .
score
head -n 5 scored.csv

printf '\nCorrect review 002, delete 003, add 021, and run the same command.\n'
sed -e 's/The lid broke after a week/The new lid is perfect/' -e '/^003/d' \
    "$data/reviews.csv" > reviews.csv
echo '021,tent,Best holiday ever.' >> reviews.csv
score
head -n 4 scored.csv
echo ...
tail -n 1 scored.csv

printf '\nThe whole table is in runs/demo/scored.csv.\n'
