package main

import (
	"fmt"
	"strings"
)

// neon writes arm64's register tile: 6 rows by 4 vectors. Edges and the addend are left to portable code.
func neon() string {
	var text strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&text, format+"\n", args...) }
	line(`#include "textflag.h"`)
	for _, t := range []struct {
		size, shift int
		lanes       string
	}{{4, 2, "S4"}, {8, 3, "D2"}} {
		four := func(first int) string {
			return fmt.Sprintf("[V%d.%s, V%d.%[2]s, V%[4]d.%[2]s, V%[5]d.%[2]s]", first, t.lanes, first+1, first+2, first+3)
		}
		line("\nTEXT ·neonFloat%dTile(SB), NOSPLIT, $0-56", 8*t.size)
		for i, name := range []string{"sums", "a", "offsets", "aStep", "b", "bStride", "depth"} {
			line("\tMOVD %s+%d(FP), R%d", name, 8*i, i)
		}
		line("\tLSL $%d, R3", t.shift)
		line("\tLSL $%d, R5", t.shift)
		for row := range tileRows { // R8 to R13 walk the rows of a
			line("\tMOVD %d(R2), R7", 8*row)
			line("\tADD R7<<%d, R1, R%d", t.shift, 8+row)
		}
		for sum := range 4 * tileRows {
			line("\tVEOR V%d.B16, V%[1]d.B16, V%[1]d.B16", sum)
		}
		line("\nrepeat:")
		line("\tVLD1.P (R4)(R5), %s", four(24))
		for row := range tileRows {
			scalar := 28 + row%4
			line("\tVLD1R.P (R%d)(R3), [V%d.%s]", 8+row, scalar, t.lanes)
			for v := range 4 {
				line("\tVFMLA V%d.%s, V%d.%[2]s, V%[4]d.%[2]s", 24+v, t.lanes, scalar, 4*row+v)
			}
		}
		line("\tSUBS $1, R6")
		line("\tBGT repeat")
		for row := range tileRows {
			line("\tVST1.P %s, 64(R0)", four(4*row))
		}
		line("\tRET")
	}
	return text.String()
}
