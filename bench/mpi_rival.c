/* Any MPI as the rival of weft bench. bench/mpis.py builds and runs it; by hand:
 *
 *   mpicc -O2 -shared -fPIC -Iinclude -Icli bench/mpi_rival.c -o rival.so
 *   WEFT_STORE=$(mktemp -d) mpiexec -n 2 weft bench --rival ./rival.so collectives */
#include "bench/rival.h"

#include <limits.h>
#include <mpi.h>

static const char *failure_of(int code)
{
    static char text[MPI_MAX_ERROR_STRING];
    int length;

    if (code == MPI_SUCCESS)
        return NULL;
    MPI_Error_string(code, text, &length);
    return text;
}

static const char *open_mpi(int rank, int size)
{
    int mpi_rank, mpi_size;

    if (MPI_Init(NULL, NULL) != MPI_SUCCESS)
        return "MPI_Init failed";
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &mpi_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &mpi_size);
    return mpi_rank == rank && mpi_size == size ? NULL : "it needs the mpiexec of its own MPI";
}

static MPI_Datatype type_of(weft_dtype dtype)
{
    switch (dtype) {
    case WEFT_FLOAT32:
        return MPI_FLOAT;
    case WEFT_FLOAT64:
        return MPI_DOUBLE;
    case WEFT_INT32:
        return MPI_INT32_T;
    case WEFT_INT64:
        return MPI_INT64_T;
    default:
        return MPI_DATATYPE_NULL;
    }
}

static int dispatch(const bench_call *call, MPI_Datatype type, int sent, int received)
{
    MPI_Comm all = MPI_COMM_WORLD;
    const int rank = call->rank, size = call->size;
    void *src = call->src.data, *dst = call->dst.data;

    switch (call->operation) {
    case BENCH_ALL_REDUCE:
        return MPI_Allreduce(src == dst ? MPI_IN_PLACE : src, dst, sent, type, MPI_SUM, all);
    case BENCH_ALL_GATHER:
        return MPI_Allgather(src, sent, type, dst, sent, type, all);
    case BENCH_REDUCE_SCATTER:
        return MPI_Reduce_scatter_block(src, dst, received, type, MPI_SUM, all);
    case BENCH_ALL_TO_ALL:
        return MPI_Alltoall(src, sent / size, type, dst, sent / size, type, all);
    case BENCH_BROADCAST:
        return MPI_Bcast(dst, received, type, 0, all);
    case BENCH_REDUCE:
        return MPI_Reduce(src == dst && rank == 0 ? MPI_IN_PLACE : src, dst, sent, type, MPI_SUM, 0,
                          all);
    case BENCH_GATHER:
        return MPI_Gather(src, sent, type, dst, sent, type, 0, all);
    case BENCH_SCATTER:
        return MPI_Scatter(src, received, type, dst, received, type, 0, all);
    default:
        return MPI_Sendrecv(src, sent, type, (rank + 1) % size, 0, dst, received, type,
                            (rank + size - 1) % size, 0, all, MPI_STATUS_IGNORE);
    }
}

static const char *run_mpi(const bench_call *call)
{
    MPI_Datatype type = type_of(call->src.dtype);

    if (type == MPI_DATATYPE_NULL)
        return "the type must be int32, int64, float32 or float64";
    if (call->src.count > INT_MAX || call->dst.count > INT_MAX)
        return "a buffer has more elements than MPI can count";
    return failure_of(dispatch(call, type, (int)call->src.count, (int)call->dst.count));
}

static void close_mpi(void)
{
    MPI_Finalize();
}

const bench_rival weft_rival = {open_mpi, run_mpi, close_mpi};
