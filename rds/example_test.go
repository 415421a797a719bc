package rds_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gords/gords/rds"
)

func ExampleSocket_ReadRemote() {
	// Both ends are in this program. Usually the owner is on another host, and sends its cookie in a datagram.
	s, err := rds.Listen("127.0.0.1:0@0")
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()
	owner := s.Addr()
	cookie, err := s.Register(rds.Region{Data: []byte("ranges may be far apart, and in any order"), Access: rds.RemoteRead})
	if err != nil {
		fmt.Println(err)
		return
	}

	first, second := make([]byte, 3), make([]byte, 6)
	err = s.ReadRemote(context.Background(), owner,
		rds.Range{Cookie: cookie, Offset: 32, Local: first},
		rds.Range{Cookie: cookie, Offset: 0, Local: second})
	fmt.Println(string(first), string(second), err)
	// Output: any ranges <nil>
}
