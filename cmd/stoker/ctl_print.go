package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf8"
)

// print writes the reply for --json, and else the tables that have rows.
func (c *ctlCommand) print(reply any, tables ...[][]any) error {
	out := cmp.Or[io.Writer](c.out, os.Stdout)
	if c.JSON {
		return json.NewEncoder(out).Encode(reply)
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for i, rows := range tables {
		if i > 0 && len(rows) > 0 {
			fmt.Fprintln(table)
		}
		for _, row := range rows {
			cells := make([]string, len(row))
			for i, cell := range row {
				cells[i] = printable(fmt.Sprint(cell))
			}
			fmt.Fprintln(table, strings.Join(cells, "\t"))
		}
	}
	return table.Flush()
}

// printable keeps a name that an engine chose from breaking the table, driving
// the terminal or turning the text's direction.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }) || !utf8.ValidString(text) {
		return strconv.Quote(text)
	}
	return text
}
