// Package buggy tests the review on blocks with bugs in them. Its block is written from what each finding id
// means, and shares no code with the model and the fault catalogue that the review reasons with, so a fault that
// the catalogue words too narrowly shows up here as a miss.
//
// The whole sweep is too slow for every commit. Run it with:
//
//	go test ./conformance/internal/buggy -sweep 100 -timeout 1h
package buggy
