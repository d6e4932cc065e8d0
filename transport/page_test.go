package transport

import (
	"reflect"
	"testing"

	"github.com/lnetgo/lnetgo/transport/internal/slots"
)

func TestEachFurtherShardHasAPageOfItsOwn(t *testing.T) {
	t.Logf("a shard takes %d bytes, and its page %d", reflect.TypeFor[shard]().Size(), reflect.TypeFor[shardPage]().Size())
	if reflect.TypeFor[uintptr]().Size() != 8 {
		t.Skip("the padding is for 64-bit pointers")
	}
	for number := 1; number < 16; number++ {
		offset := reflect.ValueOf(newShard(number)).Pointer() % slots.PageSize
		if offset >= 64 || offset+reflect.TypeFor[shardPage]().Size() > slots.PageSize {
			t.Fatalf("shard %d begins %d bytes into a page: change shardPage's padding", number, offset)
		}
	}
}
