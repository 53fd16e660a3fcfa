package kernel

import "github.com/torchparity/torchparity/goblock/tensor"

const (
	// maxDepth bounds the part of a panel that is in use at once (256 KiB), so that it stays in the
	// second-level cache beside the next one and a block of rows.
	maxDepth = 1024

	maxBlockBytes    = 1 << 20
	maxBlockRows     = 384
	fewRows          = 192       // as far as threads gain by sharing out the columns
	rowsToShare      = 32        // for each thread: enough arithmetic to hide its reading of all the weights
	smallWeightBytes = 256 << 10 // every core can keep all of such a matrix
)

// rightSide says where a product's right operand comes from.
type rightSide int

const (
	fromWeights           rightSide = iota // w, read in place
	fromTransposedWeights                  // wᵀ, repacked by each task
	fromRows                               // a row-major matrix, likewise
)

// productJob computes c = a·b + add, and then out = then(c). A task is a block of rows by one panel, or by a part of one.
type productJob[T tensor.Float] struct {
	*Engine[T]
	rows, cols, depth int
	a                 Matrix[T]
	aStep             int
	side              rightSide
	w                 Packed[T]
	b, c, add, out    Matrix[T]
	packedC           bool // c and add are laid out as a Packed of shape (cols, rows)
	then              Map[T]

	blockRows, panels, chunk int
	across                   int // tasks in a block of rows
	share                    int // if not 0, the columns in each thread's lane of tasks
	transposed               []T
}

// Linear sets y = x·wᵀ + bias, and then out = then(y) while y is still in cache.
// bias and then may be nil, and out may be y.
func (e *Engine[T]) Linear(rows int, y, x []T, w Packed[T], bias []T, then Map[T], out []T) {
	e.multiply(productJob[T]{
		rows: rows, cols: w.Out, depth: w.In, a: Rows(x, w.In), aStep: 1, w: w,
		c: Rows(y, w.Out), add: Repeated(bias), then: then, out: Rows(out, w.Out),
	})
}

// InputGradient sets dx = dy·w + add. add may be nil.
func (e *Engine[T]) InputGradient(rows int, dx, dy []T, w Packed[T], add []T) {
	e.multiply(productJob[T]{
		rows: rows, cols: w.In, depth: w.Out, a: Rows(dy, w.Out), aStep: 1,
		side: fromTransposedWeights, w: w, c: Rows(dx, w.In), add: Rows(add, w.In),
	})
}

// WeightGradient sets dw = dyᵀ·x + add. add, laid out as dw is, may be nil.
func (e *Engine[T]) WeightGradient(rows int, dw Packed[T], dy, x, add []T) {
	j := productJob[T]{
		rows: dw.In, cols: dw.Out, depth: rows, a: Rows(x, 1), aStep: dw.In, side: fromRows, b: Rows(dy, dw.Out),
		c: Rows(dw.Data, panelWidth[T]()), add: Rows(add, panelWidth[T]()), packedC: true,
	}
	if dw.In > panelWidth[T]() { // the tile would take a few bytes from each of many distant lines
		stride := roundUp(rows, lineWidth[T]()) | lineWidth[T]() // an odd number of lines spreads over the cache
		j.a, j.aStep = Rows(Grow(&e.product.transposed, dw.In*stride), stride), 1
		e.transposeAll(rows, dw.In, j.a, Rows(x, dw.In))
	}
	e.multiply(j)
}

func (e *Engine[T]) transposeAll(rows, cols int, dst, src Matrix[T]) {
	width := panelWidth[T]()
	e.Each(ceilDiv(cols, width), rows*width/2, func(task int) {
		e.transpose(rows, min(width, cols-task*width), dst.At(task*width, 0), src.At(0, task*width))
	})
}

// ColumnSums adds the sum of each column of x to sums.
func (e *Engine[T]) ColumnSums(rows int, sums, x []T) {
	one, width := []T{1}, panelWidth[T]()
	cols := len(sums)
	e.Each(ceilDiv(cols, width), rows*width/4, func(task int) {
		sum, part, n := Repeated(sums[task*width:]), Rows(x, cols).At(0, task*width), min(width, cols-task*width)
		if n%lineWidth[T]() != 0 { // the tile would read past the rows
			e.Add(rows, n, sum, sum, part, Matrix[T]{}, 0)
			return
		}
		for row := 0; row < rows; row += maxDepth {
			e.tile(1, n, min(maxDepth, rows-row), sum, Repeated(one), 0, part.At(row, 0), sum, Repeated(one))
		}
	})
}

func (e *Engine[T]) multiply(j productJob[T]) {
	width := panelWidth[T]()
	j.Engine, j.transposed = e, e.product.transposed
	j.panels = ceilDiv(j.cols, width)
	j.chunk = roundUp(ceilDiv(j.depth, e.chunks(j.depth)), width)
	if j.w.Format != Full {
		e.reserve((j.chunk + width) * width) // with a square to widen into before it is transposed
	} else if j.side != fromWeights {
		e.reserve(j.chunk * width)
	}

	j.blockRows, j.across = e.blockRows(&j), j.panels
	if j.sharesColumns() {
		j.blockRows, j.share = j.rows, roundUp(ceilDiv(j.cols, e.Threads()), width/e.sweeps)
		j.across = e.Threads() * (ceilDiv(j.share, width) + 1) // a share may start inside a panel
	}
	e.product = j
	work := (j.rows + 2) * j.depth * ceilDiv(j.cols, lineWidth[T]())
	e.team.run(&e.product, ceilDiv(j.rows, j.blockRows)*j.across, work)
}

// chunks returns into how many parts a sum of products is cut.
func (s *Set[T]) chunks(depth int) int {
	const longestWhole, shallowDepth = 640, 384
	if s.shallow && depth > longestWhole {
		return ceilDiv(depth, shallowDepth)
	}
	return ceilDiv(depth, maxDepth)
}

// blockRows chooses the height of a task, and with it how threads share the product. Where they can,
// they share out the rows, which then stay with one core from operation to operation. With few rows,
// or where each task has to pack its panel, they share out the panels, so that each reads only its own.
func (e *Engine[T]) blockRows(j *productJob[T]) int {
	tiles, limit := ceilDiv(j.rows, tileRows), min(maxBlockBytes/(j.chunk*sizeOf[T]()), maxBlockRows)/tileRows
	threads, blockTiles := e.Threads(), ceilDiv(tiles, ceilDiv(tiles, limit))
	manyRows := j.side == fromWeights && j.rows >= rowsToShare*threads
	fewPanels := j.panels < 4*threads && j.panels%threads != 0
	if manyRows || j.smallWeights() || fewPanels {
		blockTiles, _ = e.split(tiles, limit)
	}
	return blockTiles * tileRows
}

// smallWeights reports whether each thread is best left to read all the weights, and has rows enough to use them.
func (j *productJob[T]) smallWeights() bool {
	return j.panels*j.depth*panelBytes <= smallWeightBytes && j.rows >= 2*tileRows*j.Threads()
}

// sharesColumns reports whether each thread takes all the rows and an equal run of the columns. That is more even than
// whole panels or a few tiles of rows, and costs nothing where a tile is narrower than a panel.
func (j *productJob[T]) sharesColumns() bool {
	return j.sweeps > 1 && j.side == fromWeights && j.rows > tileRows && j.rows <= fewRows &&
		j.Threads() > 1 && j.panels > j.Threads() && !j.smallWeights()
}

// columns returns the columns of one task in a block of rows. They lie in one panel, and there may be none.
func (j *productJob[T]) columns(task int) (first, count int) {
	width, start, end := panelWidth[T](), 0, j.cols
	if j.share > 0 {
		each := j.across / j.Threads()
		start, task = task/each*j.share, task%each
		end = min(end, start+j.share)
	}
	panel := (start/width + task) * width
	first = max(start, panel)
	return first, min(end, panel+width) - first
}

func (j *productJob[T]) Do(task, worker int) {
	row := task / j.across * j.blockRows
	rows := min(j.blockRows, j.rows-row)
	col, cols := j.columns(task % j.across)
	if cols <= 0 {
		return
	}
	offset := col
	if j.packedC {
		offset *= j.rows
	}
	c, add := j.c.At(row, offset), j.add.At(row, offset)
	for k := 0; k < j.depth; k += j.chunk {
		depth := min(j.chunk, j.depth-k)
		if a := j.a.At(row, k*j.aStep); j.side == fromWeights && j.w.Format != Full {
			j.multiplyHalves(rows, cols, depth, k, col, c, a, add, j.scratch[worker])
		} else {
			b, ahead := j.right(k, col, depth, cols, rows, j.scratch[worker])
			j.tile(rows, cols, depth, c, a, j.aStep, b, add, ahead)
		}
		add = c
	}
	if j.then != nil {
		j.then(rows, cols, j.out.At(row, col), c, Matrix[T]{}, Matrix[T]{}, 0)
	}
}

// right returns depth × cols of the right operand from (k, col) on, and what to prefetch meanwhile.
func (j *productJob[T]) right(k, col, depth, cols, rows int, scratch []T) (b, ahead Matrix[T]) {
	width := panelWidth[T]()
	b = Rows(scratch, width)
	switch j.side {
	case fromWeights:
		b = j.w.at(k, col)
		return b, j.following(b, depth, rows)
	case fromTransposedWeights:
		for done := 0; done < depth; done += width {
			var square Matrix[T]
			if j.w.Format == Full {
				square = j.w.at(col, k+done)
			} else {
				square = b.At(j.chunk, 0)
				j.w.widen(square.Data[:cols*width], col, k+done)
			}
			j.transpose(cols, min(width, depth-done), b.At(done, 0), square)
		}
	case fromRows:
		j.Scale(depth, cols, b, j.b.At(k, col), Matrix[T]{}, Matrix[T]{}, 1)
	}
	return b, Repeated(scratch)
}

// following returns the weights that come after depth rows of m, so that fetching them is spread over
// the tiles of a product of that many rows.
func (s *Set[T]) following(m Matrix[T], depth, rows int) Matrix[T] {
	if len(m.Data) <= depth*m.Stride {
		return Repeated(m.Data)
	}
	return Rows(m.Data[depth*m.Stride:], min(lineWidth[T]()*min(rows, s.sweeps), ceilDiv(m.Stride, ceilDiv(rows, tileRows))))
}
