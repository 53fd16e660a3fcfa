package list

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEachKeepsTheOrderAndLeavesItsInput(t *testing.T) {
	items, odd := []int{4, 3, 2, 1}, func(n int) bool { return n%2 == 1 }
	assert.Equal(t, []int{3, 1}, Keep(items, odd))
	assert.Equal(t, []int{4, 2}, Drop(items, odd))
	assert.Equal(t, 3, First(items, odd))
	assert.Zero(t, First(items[:1], odd))
	assert.Equal(t, []string{"4", "3", "2", "1"}, Map(items, strconv.Itoa))
	assert.NotNil(t, Map(nil, strconv.Itoa))
	assert.Equal(t, [][]int{{4, 2}, {3, 1}}, Groups(items, odd))
	assert.Equal(t, []int{4, 3, 2, 1}, items)
}
